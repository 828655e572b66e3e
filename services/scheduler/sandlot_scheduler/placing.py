"""Gives waiting sandboxes a worker: each tenant's in order, and the tenants in turn."""

import heapq
from collections import defaultdict, deque
from contextlib import suppress
from typing import TypeVar

import tenacity
from msgspec.structs import replace

from sandlot_scheduler.dispatch import Dispatcher
from sandlot_scheduler.isolation import isolated
from sandlot_shared import telemetry
from sandlot_shared.lifecycle import Sandbox, commands
from sandlot_shared.placement import Account, NoRoom, Worker, over_quota, place, suits_pool, turn_of
from sandlot_shared.retries import retried
from sandlot_shared.store import Store, placing, workers
from sandlot_shared.store.projections import Overbooked

Holder = TypeVar("Holder", Worker, Account)

# Then it looks again, so that a newcomer does not wait out another tenant's burst.
_PLACEMENTS_PER_LOOK = 32
_IF_OVERBOOKED = tenacity.AsyncRetrying(
    retry=tenacity.retry_if_exception_type(Overbooked),
    stop=tenacity.stop_after_attempt(5),
    reraise=True,
)


class Placer:
    def __init__(self, store: Store, dispatcher: Dispatcher) -> None:
        self._store = store
        self._dispatcher = dispatcher

    async def place_waiting(self) -> None:
        """One that does not fit lets smaller ones pass, and fails at its deadline."""
        await retried(_IF_OVERBOOKED, self._look)

    async def look_ahead(self, sandbox_id: str) -> placing.View:
        """Records nothing, but lets the likely worker wake a clone meanwhile."""
        view = await placing.view(self._store)
        if (sandbox := _alone(sandbox_id, view)) and suits_pool(sandbox.spec):
            account, fleet = view.accounts[sandbox.tenant_id], list(view.fleet.values())
            if isinstance(choice := over_quota(sandbox, account) or place(sandbox, fleet), Worker):
                await self._dispatcher.foretell_start(sandbox, choice.id)
        return view

    async def place_if_alone(self, sandbox_id: str, view: placing.View) -> bool:
        """From a view of a moment ago. The transaction checks the sandbox and the room again."""
        if sandbox := _alone(sandbox_id, view):
            fleet = list(view.fleet.values())
            with suppress(Overbooked):
                return bool(await self._place(sandbox, fleet, view.accounts[sandbox.tenant_id]))
        return False

    async def _look(self) -> None:
        waiting, fleet, accounts = await placing.view(self._store)
        queues = defaultdict[str, deque[Sandbox]](deque)
        for sandbox in sorted(waiting, key=_turn_within_tenant):
            queues[sandbox.tenant_id].append(sandbox)
        turns = sorted((turn_of(queue[0], accounts[key]), key) for key, queue in queues.items())
        placed = 0
        while turns and placed < _PLACEMENTS_PER_LOOK:
            _, tenant_id = heapq.heappop(turns)
            sandbox, queue = queues[tenant_id].popleft(), queues[tenant_id]
            if worker := await self._place(sandbox, list(fleet.values()), accounts[tenant_id]):
                fleet[worker.id] = _with(worker, sandbox)
                accounts[tenant_id] = _with(accounts[tenant_id], sandbox)
                placed += 1
            if queue:
                heapq.heappush(turns, (turn_of(queue[0], accounts[tenant_id]), tenant_id))
        if turns:
            self._dispatcher.on_room()

    async def _place(
        self, sandbox: Sandbox, fleet: list[Worker], account: Account
    ) -> Worker | None:
        waiting = sandbox.operations[0]
        choice = over_quota(sandbox, account) or place(sandbox, fleet)
        if isinstance(choice, Worker) and fleet[1:] and (origin := sandbox.origin_of(waiting)):
            choice = place(sandbox, fleet, await workers.holders_of(self._store, origin.id))
        with (
            isolated(sandbox),
            telemetry.span("scheduler.place", waiting.traceparent, operation_id=waiting.id),
        ):
            if isinstance(choice, NoRoom):
                give_up = commands.GiveUpWaiting(choice.failure, choice.hopeless)
                await self._dispatcher.apply(sandbox, give_up)
            else:
                await self._dispatcher.apply(sandbox, commands.Place(waiting.id, choice.id))
                return choice
        return None


def _alone(sandbox_id: str, view: placing.View) -> Sandbox | None:
    return view.waiting[0] if [each.id for each in view.waiting] == [sandbox_id] else None


def _turn_within_tenant(sandbox: Sandbox) -> tuple[object, ...]:
    return turn_of(sandbox, Account())


def _with(holder: Holder, sandbox: Sandbox) -> Holder:
    memory_mib = holder.memory_used_mib + sandbox.spec.size.memory_mib
    return replace(holder, slots_used=holder.slots_used + 1, memory_used_mib=memory_mib)
