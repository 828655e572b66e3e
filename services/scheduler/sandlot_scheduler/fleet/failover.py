"""Gives up on workers that have gone silent, and empties those that are being drained."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sandlot_scheduler.controllers.base import Controller
from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_scheduler.controllers.router import Controllers
from sandlot_shared.bus.connection import Bus
from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.decider import R
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.projections import sandboxes, templates
from sandlot_shared.store.state import workers

# A longer gap between two checks was an outage of ours, or we were frozen.
_LONGEST_GAP_S = 4.0
_MOVES_AT_ONCE = 4
_MOVE_AGAIN_AFTER_S = 30.0


class Failover:
    """A worker's silence counts only while we could have heard it."""

    def __init__(
        self, settings: SchedulerSettings, store: Store, bus: Bus, controllers: Controllers
    ) -> None:
        self._grace_s = settings.worker_grace_s
        self._store = store
        self._bus = bus
        self._controllers = controllers
        self._hearing_since = self._checked_at = time.monotonic()
        bus.on_gap.append(self._start_over)

    async def check(self) -> None:
        try:
            # It takes a quorum, so a server that is cut off from its cluster does not pass.
            await self._bus.jetstream.stream_info(self._bus.subjects.order_stream)
            await self._store.pool.execute("SELECT 1")
        except Exception:
            self._start_over()
            raise
        if not self._has_been_hearing():
            return
        for worker_id in await workers.mark_lost(self._store):
            await self._give_up(worker_id, self._controllers.sandboxes, sandboxes.reserved_on)
            await self._give_up(worker_id, self._controllers.templates, templates.reserved_on)

    async def _give_up(
        self,
        worker_id: str,
        controller: Controller[R],
        reserved_on: Callable[[Store, str], Awaitable[list[R]]],
    ) -> None:
        for state in await reserved_on(self._store, worker_id):
            if not self._has_been_hearing():
                return
            lose = Lose(worker_id, new_id(Kind.OPERATION, self._store.region))
            with error_boundary(state.id), suppress(workers.WorkerReturned):
                await controller.step(state, lose, guards=[workers.is_lost(worker_id)])

    def _has_been_hearing(self) -> bool:
        if (now := time.monotonic()) > self._checked_at + _LONGEST_GAP_S:
            self._start_over()
        self._checked_at = now
        return now >= self._hearing_since + self._grace_s

    def _start_over(self) -> None:
        self._hearing_since = time.monotonic()


class Drainer:
    def __init__(self, store: Store, controllers: Controllers) -> None:
        self._store = store
        self._controllers = controllers
        self._tried_at: dict[tuple[str, int], float] = {}

    async def advance(self) -> None:
        """Moves a few sandboxes at a time, since each is frozen until it runs elsewhere.

        A host that asks for its own drain may have only minutes left, so it gets all at once.
        """
        now, region = time.monotonic(), self._store.region
        self._tried_at = {
            k: at for k, at in self._tried_at.items() if now < at + _MOVE_AGAIN_AFTER_S
        }
        drained = await workers.list_draining(self._store)
        fleet = await workers.list_workers(self._store) if drained else []
        leaving = {each.id for each in fleet if each.status.draining}
        for worker_id in drained:
            held = await sandboxes.reserved_on(self._store, worker_id)
            moving = sum(any(op.options.reason == "drain" for op in e.operations) for e in held)
            idle = [e for e in held if not e.operations and (e.id, e.epoch) not in self._tried_at]
            turns = len(idle) if worker_id in leaving else max(_MOVES_AT_ONCE - moving, 0)
            for sandbox in idle[:turns]:
                self._tried_at[sandbox.id, sandbox.epoch] = now
                ids = (new_id(Kind.OPERATION, region) for _ in range(2))
                with error_boundary(sandbox.id):
                    await self._controllers.sandboxes.step(sandbox, commands.Move(worker_id, *ids))
