"""E2B's calls answer once they are done, so each waits for its operation."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

from sandlot_api import inside, operations, plans
from sandlot_api.caller import Caller
from sandlot_api.e2b.errors import E2bError
from sandlot_api.operations import Intent
from sandlot_shared import calls, wire
from sandlot_shared.errors import Cause, Refusal
from sandlot_shared.events import Options
from sandlot_shared.store import snapshots

_STATUSES: dict[str, int] = {
    Cause.NO_CAPACITY: 429,
    Cause.QUOTA_EXCEEDED: 429,
    Cause.CANCELED: 404,
    Cause.TIMED_OUT: 504,
    Cause.STORE_UNREACHABLE: 503,
}
_PLAIN = Options()
# Within the minute for which a client waits.
_READY_PATIENCE_S = 45
_READY_EVERY_S = 0.5


def error_of(code: str, message: str) -> E2bError:
    return E2bError(_STATUSES.get(code, 500), f"{message} ({code})")


def succeeded(operation: wire.Operation) -> wire.Operation:
    if operation.error:
        raise error_of(operation.error.code, operation.error.message)
    if operation.finished_at is None:
        raise E2bError(504, f"the operation {operation.id} has not ended yet")
    return operation


async def carry_out(caller: Caller, plan: Callable[[], Awaitable[Intent]]) -> wire.Operation:
    return succeeded(await operations.submit(caller, await plan(), wire.MAX_WAIT_S))


async def until_ready(caller: Caller, started: wire.Operation) -> None:
    """After a boot the template's start command runs again, and only E2B's callers wait for it."""
    if (started.result or {}).get("source") != "boot":
        return
    version = (await caller.sandbox(started.sandbox_id)).spec.template_version
    with suppress(Refusal, TimeoutError):
        holder, _ = await snapshots.resolve(caller.store, caller.tenant_id, version or "none")
        ready = holder.spec.recipe and holder.spec.recipe.ready
        async with asyncio.timeout(_READY_PATIENCE_S):
            while ready and not await _succeeds(caller, started.sandbox_id, ready):
                await asyncio.sleep(_READY_EVERY_S)


async def _succeeds(caller: Caller, sandbox_id: str, script: str) -> bool:
    start = calls.StartCommand(f"ready-{secrets.token_hex(8)}", "", shell=script, attach=True)
    async with aclosing(await inside.call(caller, sandbox_id, start)) as answers:
        while not isinstance(answer := await anext(answers), calls.Exit):
            pass
    return answer.exit_code == 0


async def request(
    caller: Caller, sandbox_id: str, kind: wire.OperationKind, options: Options = _PLAIN
) -> wire.Operation:
    return await carry_out(caller, partial(plans.request, caller, sandbox_id, kind, options))
