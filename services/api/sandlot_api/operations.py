"""Records a request as an operation, and waits for its end."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import structlog
from litestar import Response

from sandlot_api.caller import Caller
from sandlot_api.notices import Notice
from sandlot_shared import telemetry, wire
from sandlot_shared.errors import Refusal
from sandlot_shared.events import Options
from sandlot_shared.ids import Kind, new_id
from sandlot_shared.lifecycle import Sandbox, commands
from sandlot_shared.lifecycle.views import with_outcome
from sandlot_shared.store import idempotency, progress, sandboxes, streams

log = structlog.get_logger()

Accepted = Response[wire.Operation]


@dataclass(frozen=True)
class Intent:
    sandbox_id: str
    command: commands.Create | commands.Request
    companions: Sequence[streams.Companion] = ()
    loaded: Sandbox | None = None


def command(caller: Caller, kind: wire.OperationKind, options: Options) -> commands.Request:
    operation_id = new_id(Kind.OPERATION, caller.store.region)
    return commands.Request(kind, operation_id, telemetry.traceparent(), options)


async def carry_out(
    caller: Caller,
    plan: Callable[[], Awaitable[Intent]],
    wait_s: float | None,
    claim: idempotency.Claim | None,
) -> Accepted:
    return accepted(await submit_once(caller, plan, wait_s, claim), wait_s)


def accepted(operation: wire.Operation, wait_s: float | None) -> Accepted:
    status = 200 if wait_s is not None and operation.finished_at else 202
    location = f"/v1/operations/{operation.id}"
    return Response(operation, status_code=status, headers={"Location": location})


async def submit_once(
    caller: Caller,
    plan: Callable[[], Awaitable[Intent]],
    wait_s: float | None,
    claim: idempotency.Claim | None,
) -> wire.Operation:
    """With a claim that an earlier request has taken, gives that request's operation."""
    try:
        return await submit(caller, await plan(), wait_s, claim)
    except (idempotency.KeyTaken, Refusal):
        # The first request may be the very reason why its repeat is refused.
        earlier = await idempotency.earlier_operation_id(caller.store, claim) if claim else None
        if earlier is None:
            raise
        return await get(caller, earlier, wait_s)


async def submit(
    caller: Caller, intent: Intent, wait_s: float | None, claim: idempotency.Claim | None = None
) -> wire.Operation:
    then = intent.command.then if isinstance(intent.command, commands.Create) else None
    sandbox_id, operation_id = intent.sandbox_id, (then or intent.command).operation_id
    with caller.backend.notices.watch(operation_id) as ended:
        change = await streams.execute(
            caller.store,
            sandbox_id,
            intent.command,
            loaded=intent.loaded,
            plain=[idempotency.taking(claim, operation_id)] if claim else [],
            companions=intent.companions,
            is_awaited=bool(wait_s),
        )
        operation = change.operations[operation_id]
        log.info("accepted", kind=operation.kind, sandbox_id=sandbox_id, operation_id=operation_id)
        return await _until_ended(caller, operation, ended, wait_s)


async def get(caller: Caller, operation_id: str, wait_s: float | None) -> wire.Operation:
    with caller.backend.notices.watch(operation_id) as ended:
        operation = await sandboxes.operation(caller.store, caller.tenant_id, operation_id)
        operation = await _until_ended(caller, operation, ended, wait_s)
    if operation.state == "running":
        operation.progress = await progress.read(caller.store, operation_id)
    return operation


async def _until_ended(
    caller: Caller, operation: wire.Operation, ended: Notice, wait_s: float | None
) -> wire.Operation:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + (wait_s or 0)
    while operation.finished_at is None and loop.time() < deadline:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await ended.wait()
        if ended.cause:
            return with_outcome(operation, ended.cause.event, ended.cause.at)
        ended.clear()
        operation = await sandboxes.operation(caller.store, caller.tenant_id, operation.id)
    return operation
