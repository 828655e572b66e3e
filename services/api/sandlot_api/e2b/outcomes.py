"""Waits for operations, because E2B's calls answer only when their work is done."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

from sandlot_api import sandbox_client
from sandlot_api.e2b.errors import E2bError, no_room
from sandlot_api.http.caller import Caller
from sandlot_api.usecases import operations, sandbox_requests
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain.errors import LACK_OF_ROOM, Cause, RequestError
from sandlot_shared.domain.events import Options
from sandlot_shared.protocol import calls, wire
from sandlot_shared.store.config import quotas
from sandlot_shared.store.projections import templates

_STATUSES: dict[str, int] = {
    Cause.WRONG_STATE: 400,
    Cause.CANCELED: 404,
    Cause.TIMED_OUT: 504,
    Cause.STORE_UNREACHABLE: 503,
}
_PLAIN = Options()
# Shorter than the minute for which E2B's clients wait.
_READY_TIMEOUT_S = 45
_READY_EVERY_S = 0.5


def error_of(code: str, message: str) -> E2bError:
    return E2bError(_STATUSES.get(code, 500), f"{message} ({code})")


async def start_error(caller: Caller, sandbox_id: str, code: str, message: str) -> E2bError:
    """Why a VM did not start. A client is told to wait only for room that can come."""
    if code == Cause.QUOTA_EXCEEDED:
        size = (await caller.sandbox(sandbox_id)).spec.size
        quota = (await quotas.account(caller.store, caller.tenant_id)).quota
        needs = (size.memory_mib, quota.memory_mib), (size.disk_mib, quota.disk_mib)
        if any(limit and asked > limit for asked, limit in needs):
            return E2bError(400, f"the sandbox alone is over the quota: {message} ({code})")
    return no_room(f"{message} ({code})") if code in LACK_OF_ROOM else error_of(code, message)


async def until_started(caller: Caller, start: wire.Operation) -> None:
    """Takes a create or a wake that has ended."""
    if error := start.error:
        raise await start_error(caller, start.target_id, error.code, error.message)
    await _until_ready(caller, succeeded(start))


def succeeded(operation: wire.Operation) -> wire.Operation:
    if operation.error:
        raise error_of(operation.error.code, operation.error.message)
    if operation.finished_at is None:
        raise E2bError(504, f"the operation {operation.id} has not ended yet")
    return operation


async def run(caller: Caller, plan: Callable[[], Awaitable[Intent]]) -> wire.Operation:
    return succeeded(await operations.submit(caller, await plan(), wire.MAX_WAIT_S))


async def _until_ready(caller: Caller, started: wire.Operation) -> None:
    """Waits for the template's ready command after a boot, which runs its start command again."""
    if (started.result or {}).get("source") != "boot":
        return
    spec = (await caller.sandbox(started.target_id)).spec
    if spec.template_version is None:
        return
    with suppress(RequestError, TimeoutError):
        reference = f"{spec.template}:{spec.template_version}"
        snapshot = (await templates.resolve(caller.store, caller.tenant_id, reference)).snapshot
        ready = snapshot.ready if snapshot else None
        async with asyncio.timeout(_READY_TIMEOUT_S):
            while ready and not await _succeeds(caller, started.target_id, ready):
                await asyncio.sleep(_READY_EVERY_S)


async def _succeeds(caller: Caller, sandbox_id: str, script: str) -> bool:
    start = calls.StartCommand(f"ready-{secrets.token_hex(8)}", "", shell=script, attach=True)
    async with aclosing(await sandbox_client.call(caller, sandbox_id, start)) as answers:
        while not isinstance(answer := await anext(answers), calls.Exit):
            pass
    return answer.exit_code == 0


async def request(
    caller: Caller, sandbox_id: str, kind: wire.OperationKind, options: Options = _PLAIN
) -> wire.Operation:
    return await run(caller, partial(sandbox_requests.request, caller, sandbox_id, kind, options))
