"""Records a create on the terms on which it was sent to this region."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.regions.remote import TERMS_HEADER
from sandlot_api.usecases import operations
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain import room
from sandlot_shared.domain.batch import Start
from sandlot_shared.domain.errors import Code, NoRoomYet
from sandlot_shared.domain.events import CreateOptions, Spec
from sandlot_shared.domain.sandbox.commands import Create
from sandlot_shared.protocol import wire
from sandlot_shared.store import OUTAGES
from sandlot_shared.store.log.idempotency import Claim
from sandlot_shared.store.projections import backlog
from sandlot_shared.store.state import create_keys

Body = TypeVar("Body", bound=wire.CreateSandbox)


class Terms(msgspec.Struct):
    needs_room: bool = False
    """Refuse it rather than let it wait, since another region may have room."""
    attempt: int = 0
    """The client's count of its attempts, if it keeps one."""
    doubts: int = 0
    """How many regions may have served the key already, without being able to say so."""


def after_failover(request: HttpRequest, body: Body) -> Body:
    """A create that has come to its replica's region keeps the replica in the one that it meant."""
    peers = caller_of(request).backend.peers
    if body.replica_region != peers.region or body.region:
        return body
    first_address = peers.region_called(request.headers.get(wire.REGION_HEADER, ""))
    meant = body.regions or ([first_address] if first_address else [])
    others = [each for each in meant if each in peers.others]
    return replace(body, replica_region=others[0]) if others else body


async def submit(
    request: HttpRequest,
    body: object,
    plan: Callable[[], Awaitable[Intent]],
    wait_s: float | None,
    claim: Claim | None,
) -> wire.Operation:
    """Like `operations.submit_once`, for a request that creates sandboxes."""
    caller = caller_of(request)
    peers, store = caller.backend.peers, caller.store
    if not (peers.others and claim):
        return await operations.submit_once(caller, plan, wait_s, claim)
    terms = msgspec.json.decode(request.headers.get(TERMS_HEADER.decode(), "{}"), type=Terms)
    planned: list[str] = []

    async def noted_plan() -> Intent:
        intent = await plan()
        planned.append(intent.command.operation_id)
        ids, fingerprint = _sandboxes_of(intent)[0], peers.digest(body)
        noting = create_keys.noting(claim, fingerprint, ids, terms.attempt, terms.doubts)
        return dataclasses.replace(intent, alongside=[*intent.alongside, noting])

    if terms.needs_room:
        operation = await _submit_if_room(caller, noted_plan, claim)
    else:
        operation = await operations.submit_once(caller, noted_plan, None, claim)
    if operation.id not in planned:
        await create_keys.note_repeat(store, claim, terms.attempt, terms.doubts)
    try:
        return await operations.get(caller, operation.id, wait_s) if wait_s else operation
    except OUTAGES:
        return operation
    finally:
        if caller.request.is_gone:
            with suppress(*OUTAGES):
                await create_keys.note_unheard(store, claim)


async def _submit_if_room(
    caller: Caller, plan: Callable[[], Awaitable[Intent]], claim: Claim
) -> wire.Operation:
    """These creates take turns from their check to their commit, or a burst would all see room."""
    backend, store = caller.backend, caller.store

    async def checked_plan() -> Intent:
        intent = await plan()
        # One slow answer does not make a region down.
        await backend.scheduler_probe.require(tries=2)
        await turn.enter_async_context(backend.room_turn)
        await turn.enter_async_context(backlog.turn(store))
        ids, spec, options = _sandboxes_of(intent)
        demand = room.demand_for(caller.tenant_id, spec, options, datetime.now(UTC))
        view = await backlog.view(store, caller.tenant_id)
        if why := room.shortage(demand, len(ids), view.waiting, view.fleet, view.accounts):
            raise NoRoomYet(Code.TOO_MANY, f"the region {store.region} is full: {why}")
        return intent

    async with AsyncExitStack() as turn:
        return await operations.submit_once(caller, checked_plan, None, claim)


def _sandboxes_of(intent: Intent) -> tuple[Sequence[str], Spec, CreateOptions]:
    if isinstance(command := intent.command, Create):
        return [command.sandbox_id], command.spec, command.options
    assert isinstance(command, Start)
    return command.options.children, command.options.child_spec, command.options.create
