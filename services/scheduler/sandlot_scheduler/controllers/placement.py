"""Gives waiting operations a worker: each tenant's in order, and the tenants in turn.

A round reads the front of the queue, chooses for all of it, and records the choices at once, so
that they commit as a group. It claims them first, which sends other schedulers further back.
"""

import heapq
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import tenacity

from sandlot_scheduler.controllers.error_boundary import all_at_once, error_boundary
from sandlot_scheduler.controllers.fleet_view import FleetView
from sandlot_shared.domain.placement import (
    Account,
    Demand,
    GiveUpWaiting,
    NoRoom,
    Place,
    after_placing,
    over_quota,
    turn_of,
)
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.retries import with_retries
from sandlot_shared.store import Store
from sandlot_shared.store.projections import queue
from sandlot_shared.store.projections.capacity import Overbooked

Step = Callable[[str, Place | GiveUpWaiting], Awaitable[bool]]
"""Applies a command to the resource with this id, and returns whether anything was recorded."""

_PLACEMENTS_PER_ROUND = 64
# A round ends after this many, so that a newcomer does not wait while a long queue times out.
_FAILURES_PER_ROUND = 16
# How far a tenant's queue is read while nothing of it fits.
_BLOCKED_DEPTH = 2
_IF_OVERBOOKED = tenacity.AsyncRetrying(
    retry=tenacity.retry_if_exception_type(Overbooked),
    stop=tenacity.stop_after_attempt(5),
    reraise=True,
)


@dataclass
class _Plan:
    chosen: list[tuple[Demand, Place]] = field(default_factory=list)
    unplaced: list[tuple[Demand, NoRoom]] = field(default_factory=list)
    lacks_room: bool = False
    """Some demand found no worker, as opposed to being over its quota."""
    is_cut_short: bool = False
    """The next in turn may be a demand that the view lacks."""


class Placer:
    def __init__(self, store: Store, step: Step) -> None:
        self._store = store
        self._step = step
        self._id = secrets.token_hex(8)
        self._depths: dict[str, int] = {}
        # Reading all workers costs more than the rest of a round, so the rounds of a burst share
        # one read. A lone demand, and any that does not fit, gets a new one.
        self._kept_fleet: FleetView | None = None

    async def place_waiting(self) -> None:
        """Place all that fits. What does not fit lets others pass, and fails at its deadline."""
        while await with_retries(_IF_OVERBOOKED, self._round):
            pass

    async def _round(self) -> bool:
        """Work through one view of the queue, and return whether another is needed at once."""
        kept = self._kept_fleet if self._kept_fleet and self._kept_fleet.is_recent else None
        self._kept_fleet = None
        view = await queue.view(self._store, self._id, self._depths, with_fleet=kept is None)
        fleet = kept or FleetView(self._store, view.fleet)
        plan = await self._plan(view, fleet)
        if kept and plan.lacks_room:
            return True
        self._adjust_depths(view, plan)
        ours = await self._claim(plan.chosen)
        placed = await self._apply_all(ours)
        if not plan.lacks_room and (kept or len(plan.chosen) > 1):
            self._kept_fleet = fleet
        failed = await self._apply_all(_to_give_up(plan.unplaced))
        return failed > 0 or (plan.is_cut_short and (placed > 0 or len(ours) < len(plan.chosen)))

    async def _plan(self, view: queue.View, fleet: FleetView) -> _Plan:
        accounts, plan, counts = view.accounts, _Plan(), Counter[str]()
        queues = defaultdict[str, deque[Demand]](deque)
        for demand in sorted(view.waiting, key=lambda each: turn_of(each, Account())):
            queues[demand.tenant_id].append(demand)
        turns = sorted((turn_of(own[0], accounts[key]), key) for key, own in queues.items())
        while turns and not plan.is_cut_short:
            _, tenant_id = heapq.heappop(turns)
            own = queues[tenant_id]
            demand = own.popleft()
            with error_boundary(demand.target_id):
                if refusal := over_quota(demand, accounts[tenant_id]):
                    plan.unplaced.append((demand, refusal))
                elif isinstance(choice := await fleet.reserve(demand), NoRoom):
                    plan.unplaced.append((demand, choice))
                    plan.lacks_room = True
                else:
                    plan.chosen.append((demand, Place(demand.operation_id, choice.id)))
                    accounts[tenant_id] = after_placing(accounts[tenant_id], demand)
                    counts[tenant_id] += 1
                    plan.is_cut_short = (
                        counts[tenant_id] == self._depths.get(tenant_id, queue.DEPTH)
                        or len(plan.chosen) == _PLACEMENTS_PER_ROUND
                    )
            if own:
                heapq.heappush(turns, (turn_of(own[0], accounts[tenant_id]), tenant_id))
        return plan

    def _adjust_depths(self, view: queue.View, plan: _Plan) -> None:
        """The next round reads twice as much of a tenant's queue as this one has placed."""
        placed = Counter(demand.tenant_id for demand, _ in plan.chosen)
        blocked = {demand.tenant_id for demand, _ in plan.unplaced}
        self._depths = {
            tenant_id: max(
                min(2 * placed[tenant_id], _PLACEMENTS_PER_ROUND),
                _BLOCKED_DEPTH if tenant_id in blocked else queue.DEPTH,
            )
            for tenant_id in {each.tenant_id for each in view.waiting}
        }

    async def _claim(self, chosen: list[tuple[Demand, Place]]) -> list[tuple[Demand, Place]]:
        """A claim only saves work, since the append decides. For one it would cost as much."""
        if len(chosen) < 2:
            return chosen
        won = await queue.claim(self._store, self._id, [each.target_id for each, _ in chosen])
        return [each for each in chosen if each[0].target_id in won]

    async def _apply_all(self, commands: Sequence[tuple[Demand, Place | GiveUpWaiting]]) -> int:
        """Returns how many were recorded. Another scheduler has probably just done the others."""
        return sum(await all_at_once({e[0].target_id: self._apply(*e) for e in commands}))

    async def _apply(self, demand: Demand, command: Place | GiveUpWaiting) -> bool:
        with telemetry.span(
            "scheduler.place", demand.traceparent, operation_id=demand.operation_id
        ):
            return await self._step(demand.target_id, command)


def _to_give_up(unplaced: list[tuple[Demand, NoRoom]]) -> list[tuple[Demand, GiveUpWaiting]]:
    """Those that are overdue or can never fit."""
    now = datetime.now(UTC)
    commands = (
        (demand, GiveUpWaiting(why.failure, why.hopeless, demand.operation_id))
        for demand, why in sorted(unplaced, key=lambda each: each[0].deadline)
    )
    return [each for each in commands if each[1].ends(each[0], now)][:_FAILURES_PER_ROUND]
