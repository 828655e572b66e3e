"""Records a create on the terms on which it was sent to this region."""

import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime

import msgspec

from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.regions.remote import TERMS_HEADER
from sandlot_api.usecases import operations, readiness
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain import room
from sandlot_shared.domain.errors import Code, NoRoomYet
from sandlot_shared.domain.placement import Demand, Origin
from sandlot_shared.domain.sandbox.capacity import built_in_template
from sandlot_shared.domain.sandbox.commands import Create
from sandlot_shared.protocol import wire
from sandlot_shared.store import OUTAGES
from sandlot_shared.store.log.idempotency import Claim
from sandlot_shared.store.projections import backlog
from sandlot_shared.store.state import create_keys


class Terms(msgspec.Struct):
    needs_room: bool = False
    """Refuse it rather than let it wait, since another region may have room."""
    attempt: int = 0
    """The client's count of its attempts, if it keeps one."""
    doubts: int = 0
    """How many regions may have served the key already, without being able to say so."""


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
    noting = create_keys.noting(claim, peers.digest(body), terms.attempt, terms.doubts)
    planned: list[str] = []

    async def noted_plan() -> Intent:
        intent = await plan()
        planned.append(intent.command.operation_id)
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
        await readiness.require_scheduler(backend)
        await turn.enter_async_context(backend.room_turn)
        await turn.enter_async_context(backlog.turn(store))
        demand, count = _demand_of(intent)
        view = await backlog.view(store, caller.tenant_id)
        if why := room.shortage(demand, count, view.waiting, view.fleet, view.accounts):
            raise NoRoomYet(Code.TOO_MANY, f"the region {store.region} is full: {why}")
        return intent

    async with AsyncExitStack() as turn:
        return await operations.submit_once(caller, checked_plan, None, claim)


def _demand_of(intent: Intent) -> tuple[Demand, int]:
    """What each of its sandboxes will ask of a worker, and how many they are."""
    create, now = intent.command, datetime.now(UTC)
    assert isinstance(create, Create)
    spec, layer = create.spec, create.options.origin
    memory = create.options.memory
    origin = Origin(layer.id, layer.worker_id, layer.capture, memory) if layer else None
    ids = intent.target_id, create.operation_id, create.tenant_id
    return Demand(*ids, spec.size, now, now, origin, built_in_template(spec)), 1
