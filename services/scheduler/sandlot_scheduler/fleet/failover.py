"""Gives up on workers that have gone silent."""

import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta

import structlog

from sandlot_scheduler.controllers.base import Controller
from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_scheduler.controllers.router import Controllers
from sandlot_shared.bus.connection import Bus
from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.decider import R
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.projections import sandboxes, templates
from sandlot_shared.store.state import workers

log = structlog.get_logger()

# A longer gap between two checks was an outage of ours, or we were frozen.
_LONGEST_GAP_S = 4.0
# A smaller jump of the database's clock fits between the ends of a lease and of its grace period.
_LARGEST_JUMP_S = 2.0


class Failover:
    """A worker's silence counts only while we could have heard it.

    A grace period ends by the database's clock, and a lease by the worker's monotonic one. If the
    former jumped ahead, a sandbox would start elsewhere while its lease still held. So a jump
    counts as an outage, and silence is judged by a time that was checked for one.
    """

    def __init__(
        self, settings: SchedulerSettings, store: Store, bus: Bus, controllers: Controllers
    ) -> None:
        self._grace_s = settings.worker_grace_s
        self._store = store
        self._bus = bus
        self._controllers = controllers
        self._hearing_since = self._checked_at = time.monotonic()
        self._clock_offset_s: float | None = None
        self._has_jumped = False
        bus.on_gap.append(self._start_over)

    async def check(self) -> None:
        try:
            # It takes a quorum, so a server that is cut off from its cluster does not pass.
            await self._bus.jetstream.stream_info(self._bus.subjects.order_stream)
            now = await self._database_time()
        except Exception:
            self._start_over()
            raise
        if not self._has_been_hearing():
            return
        if self._has_jumped:
            # Only now, or a scheduler that still went by the old time would find every worker lost.
            await workers.shorten_grace(self._store, timedelta(seconds=self._grace_s))
            self._has_jumped = False
        for worker_id in await workers.mark_lost(self._store, now):
            held = await sandboxes.reserved_on(self._store, worker_id)
            await self._give_up(worker_id, now, self._controllers.sandboxes, held)
            building = await templates.reserved_on(self._store, worker_id)
            await self._give_up(worker_id, now, self._controllers.templates, building)
        for writer in await sandboxes.failed_writers_on_lost_workers(self._store):
            assert writer.worker_id is not None
            await self._give_up(writer.worker_id, now, self._controllers.sandboxes, [writer])

    async def _database_time(self) -> datetime:
        asked_at = time.monotonic()
        now: datetime = await self._store.pool.fetchval("SELECT now()")
        # The server read its clock at some moment between the question and the answer.
        least_s, most_s = now.timestamp() - time.monotonic(), now.timestamp() - asked_at
        known_s = most_s if self._clock_offset_s is None else self._clock_offset_s
        offset_s = min(max(known_s, least_s), most_s)
        if abs(offset_s - known_s) > _LARGEST_JUMP_S:
            log.warning("the database's clock has jumped", seconds=round(offset_s - known_s))
            self._start_over()
            self._has_jumped = True
        self._clock_offset_s = offset_s
        return now

    async def _give_up(
        self, worker_id: str, now: datetime, controller: Controller[R], held: Iterable[R]
    ) -> None:
        for state in held:
            if not self._has_been_hearing():
                return
            lose = Lose(worker_id, new_id(Kind.OPERATION, self._store.region))
            with error_boundary(state.id), suppress(workers.WorkerReturned):
                await controller.step(state, lose, guards=[workers.is_lost(worker_id, now)])

    def _has_been_hearing(self) -> bool:
        if (now := time.monotonic()) > self._checked_at + _LONGEST_GAP_S:
            self._start_over()
        self._checked_at = now
        return now >= self._hearing_since + self._grace_s

    def _start_over(self) -> None:
        self._hearing_since = time.monotonic()
