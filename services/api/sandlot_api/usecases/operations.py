"""Records a request as an operation, waits for its end, or cancels it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import structlog
from litestar import Response

from sandlot_api.http.caller import Caller
from sandlot_api.usecases.event_waiters import EventWaiter
from sandlot_shared.domain.commands import Cancel
from sandlot_shared.domain.decider import Resource
from sandlot_shared.domain.errors import Code, RequestError, VolumeChanged
from sandlot_shared.domain.events import Snapshot
from sandlot_shared.domain.id_kinds import kind_of
from sandlot_shared.domain.operations import with_outcome
from sandlot_shared.domain.snapshot.commands import Delete
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store import OUTAGES
from sandlot_shared.store.log import idempotency
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import layers, operations
from sandlot_shared.store.state import progress
from sandlot_shared.store.statements import Statement

log = structlog.get_logger()

# The time that the database gets beyond a call's `wait`: to record it, and for a last read.
_RECORDING_S = 5
_LAST_READ_S = 2
# A commit can come between the reading of a volume's version and the append that builds on it.
_REPLANS = 3

Accepted = Response[wire.Operation]


class NewOperation(Protocol):
    """A command that queues an operation."""

    @property
    def operation_id(self) -> str: ...


@dataclass(frozen=True)
class Intent:
    """A checked request, as the arguments of the `append` that records it."""

    target_id: str
    command: NewOperation
    loaded: Resource | None = None
    is_new: bool = False
    guards: Sequence[Statement] = ()
    alongside: Sequence[Statement] = ()


def new_operation_id(caller: Caller) -> str:
    return new_id(Kind.OPERATION, caller.store.region)


def borrowing(snapshot: Snapshot | None) -> list[Statement]:
    """The guard for a request that starts from this snapshot, which may be deleted meanwhile."""
    return [layers.borrow(snapshot.id, snapshot.layer.id)] if snapshot else []


def delete_snapshot(caller: Caller, snapshot_id: str) -> Intent:
    return Intent(snapshot_id, Delete(new_operation_id(caller), telemetry.traceparent()))


async def submit_and_respond(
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
    """If an earlier request has used the same `Idempotency-Key`, returns that one's operation."""
    try:
        for _ in range(_REPLANS):
            with suppress(VolumeChanged):
                return await submit(caller, await plan(), wait_s, claim)
        return await submit(caller, await plan(), wait_s, claim)
    except (idempotency.KeyTaken, RequestError):
        # The first request may be why its repeat is refused, for example by taking the name.
        earlier = await idempotency.earlier_operation_id(caller.store, claim) if claim else None
        if earlier is None:
            raise
        return await get(caller, earlier, wait_s)


async def submit(
    caller: Caller, intent: Intent, wait_s: float | None, claim: idempotency.Claim | None = None
) -> wire.Operation:
    store, target_id, operation_id = caller.store, intent.target_id, intent.command.operation_id
    taking = [idempotency.taking(claim, operation_id)] if claim else []
    with caller.backend.event_waiters.watch(operation_id) as ended:
        deadline = _deadline(wait_s)
        async with asyncio.timeout_at(deadline + _RECORDING_S if wait_s else None):
            change = await append(
                store,
                store.aggregates[kind_of(target_id)],
                target_id,
                intent.command,
                actor=caller.key_id,
                loaded=intent.loaded,
                is_new=intent.is_new,
                guards=intent.guards,
                alongside=[*taking, *intent.alongside],
            )
        operation = change.operations[operation_id]
        log.info("accepted", kind=operation.kind, target_id=target_id, operation_id=operation_id)
        return await _until_ended(caller, operation, ended, deadline)


async def get(caller: Caller, operation_id: str, wait_s: float | None) -> wire.Operation:
    deadline = _deadline(wait_s)
    with caller.backend.event_waiters.watch(operation_id) as ended:
        operation = await operations.load(caller.store, caller.tenant_id, operation_id)
        operation = await _until_ended(caller, operation, ended, deadline)
    if operation.state == "running":
        with suppress(*OUTAGES):
            async with asyncio.timeout(_LAST_READ_S):
                operation.progress = await progress.read(caller.store, operation_id)
    return operation


async def cancel(caller: Caller, operation_id: str) -> wire.Operation:
    """Safe to repeat: an operation that is canceled already is returned as it is."""
    store = caller.store
    operation = await operations.load(store, caller.tenant_id, operation_id)
    if operation.finished_at is None:
        aggregate = store.aggregates[kind_of(operation.target_id)]
        await append(
            store, aggregate, operation.target_id, Cancel(operation_id), actor=caller.key_id
        )
        operation = await operations.load(store, caller.tenant_id, operation_id)
    if operation.state != "canceled":
        message = f"the {operation.kind} {operation_id} has already {operation.state}"
        raise RequestError(Code.WRONG_STATE, message)
    return operation


def _deadline(wait_s: float | None) -> float:
    return asyncio.get_running_loop().time() + (wait_s or 0)


async def _until_ended(
    caller: Caller, operation: wire.Operation, ended: EventWaiter, deadline: float
) -> wire.Operation:
    """If the database stops answering, the caller still learns which operation is its own."""
    loop = asyncio.get_running_loop()
    while operation.finished_at is None and loop.time() < deadline:
        with suppress(TimeoutError):
            async with caller.request.while_connected(), asyncio.timeout_at(deadline):
                await ended.wait()
        if ended.cause:
            return with_outcome(operation, ended.cause.event, ended.cause.at)
        ended.clear()
        try:
            async with asyncio.timeout_at(deadline + _LAST_READ_S):
                operation = await operations.load(caller.store, caller.tenant_id, operation.id)
        except OUTAGES:
            if loop.time() < deadline:
                raise
    return operation
