"""Gives waiting operations a worker: each tenant's in order, and the tenants in turn."""

import heapq
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

import tenacity

from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_shared.domain.placement import (
    Account,
    Demand,
    GiveUpWaiting,
    NoRoom,
    Place,
    Worker,
    after_placing,
    over_quota,
    place,
    turn_of,
)
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.retries import with_retries
from sandlot_shared.store import Store
from sandlot_shared.store.projections import queue
from sandlot_shared.store.projections.capacity import Overbooked
from sandlot_shared.store.state import workers

Step = Callable[[str, Place | GiveUpWaiting], Awaitable[bool]]
"""Applies a command to the resource with this id, and returns whether anything was recorded."""

# A round ends after this many, so that a newcomer does not wait while a long queue times out.
_FAILURES_PER_ROUND = 4
_IF_OVERBOOKED = tenacity.AsyncRetrying(
    retry=tenacity.retry_if_exception_type(Overbooked),
    stop=tenacity.stop_after_attempt(5),
    reraise=True,
)


class Placer:
    def __init__(self, store: Store, step: Step) -> None:
        self._store = store
        self._step = step

    async def place_waiting(self) -> None:
        """Place all that fits. What does not fit lets others pass, and fails at its deadline."""
        while await with_retries(_IF_OVERBOOKED, self._round):
            pass

    async def _round(self) -> bool:
        """Work through one view of the queue, and return whether another is needed at once."""
        view = await queue.view(self._store)
        fleet, accounts = view.fleet, view.accounts
        queues = defaultdict[str, deque[Demand]](deque)
        for demand in sorted(view.waiting, key=lambda each: turn_of(each, Account())):
            queues[demand.tenant_id].append(demand)
        turns = sorted((turn_of(own[0], accounts[key]), key) for key, own in queues.items())
        recorded, unplaced = list[bool](), list[tuple[Demand, NoRoom]]()
        # After DEPTH placements, the next in turn may be a demand that the view lacks.
        while turns and len(recorded) < queue.DEPTH:
            _, tenant_id = heapq.heappop(turns)
            own = queues[tenant_id]
            demand = own.popleft()
            with error_boundary(demand.target_id):
                choice = await self._choose(demand, view)
                if isinstance(choice, Worker):
                    # If nothing is recorded, another scheduler has probably just placed it.
                    recorded.append(
                        await self._apply(demand, Place(demand.operation_id, choice.id))
                    )
                    fleet[choice.id] = after_placing(choice, demand)
                    accounts[tenant_id] = after_placing(accounts[tenant_id], demand)
                else:
                    unplaced.append((demand, choice))
            if own:
                heapq.heappush(turns, (turn_of(own[0], accounts[tenant_id]), tenant_id))
        failed = await self._give_up(unplaced)
        return failed > 0 or (len(recorded) == queue.DEPTH and any(recorded))

    async def _choose(self, demand: Demand, view: queue.View) -> Worker | NoRoom:
        fleet = list(view.fleet.values())
        choice = over_quota(demand, view.accounts[demand.tenant_id]) or place(demand, fleet)
        # Asking who has the layer costs a round trip, so it is done only if there is a choice.
        if isinstance(choice, Worker) and demand.origin and len(fleet) > 1:
            holders = await workers.with_layer(self._store, demand.origin.layer_id)
            return place(demand, fleet, holders)
        return choice

    async def _give_up(self, unplaced: list[tuple[Demand, NoRoom]]) -> int:
        """Fail those that are overdue or can never fit, and return how many were failed."""
        now, failed = datetime.now(UTC), 0
        for demand, why in sorted(unplaced, key=lambda each: each[0].deadline):
            command = GiveUpWaiting(why.failure, why.hopeless, demand.operation_id)
            if failed < _FAILURES_PER_ROUND and command.ends(demand, now):
                with error_boundary(demand.target_id):
                    failed += await self._apply(demand, command)
        return failed

    async def _apply(self, demand: Demand, command: Place | GiveUpWaiting) -> bool:
        with telemetry.span(
            "scheduler.place", demand.traceparent, operation_id=demand.operation_id
        ):
            return await self._step(demand.target_id, command)
