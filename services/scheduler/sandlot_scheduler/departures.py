"""Gives up on workers that have gone silent, and empties those that are being drained."""

import time
from contextlib import suppress
from functools import partial

from sandlot_scheduler.dispatch import Dispatcher
from sandlot_scheduler.isolation import isolated
from sandlot_shared.bus.connection import Bus
from sandlot_shared.ids import Kind, new_id
from sandlot_shared.lifecycle import commands
from sandlot_shared.settings import SchedulerSettings
from sandlot_shared.store import Store, sandboxes, workers

# A longer gap between two looks was an outage of ours, or we were frozen.
_LONGEST_GAP_S = 4.0
_MOVES_AT_ONCE = 4
_MOVE_AGAIN_AFTER_S = 30.0


class Losses:
    """A worker's silence counts only while we could have heard it."""

    def __init__(
        self, settings: SchedulerSettings, store: Store, bus: Bus, dispatcher: Dispatcher
    ) -> None:
        self._grace_s = settings.worker_grace_s
        self._store = store
        self._bus = bus
        self._dispatcher = dispatcher
        self._hearing_since = self._looked_at = time.monotonic()
        bus.on_gap.append(self._start_over)

    async def look(self) -> None:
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
            still_lost = partial(workers.hold_lost, worker_id=worker_id)
            for sandbox in await sandboxes.reserved_on(self._store, worker_id):
                if not self._has_been_hearing():
                    return
                lose = commands.Lose(worker_id, new_id(Kind.OPERATION, self._store.region))
                with isolated(sandbox), suppress(workers.HeardAgain):
                    await self._dispatcher.apply(sandbox, lose, still_lost)

    def _has_been_hearing(self) -> bool:
        if (now := time.monotonic()) > self._looked_at + _LONGEST_GAP_S:
            self._start_over()
        self._looked_at = now
        return now >= self._hearing_since + self._grace_s

    def _start_over(self) -> None:
        self._hearing_since = time.monotonic()


class Drains:
    def __init__(self, store: Store, dispatcher: Dispatcher) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._tried_at: dict[tuple[str, int], float] = {}

    async def advance(self) -> None:
        """A few at a time, since each stands still from its turn until it runs elsewhere."""
        now, region = time.monotonic(), self._store.region
        self._tried_at = {
            k: at for k, at in self._tried_at.items() if now < at + _MOVE_AGAIN_AFTER_S
        }
        for worker_id in await workers.being_drained(self._store):
            held = await sandboxes.reserved_on(self._store, worker_id)
            moving = sum(any(op.options.reason == "drain" for op in e.operations) for e in held)
            idle = [e for e in held if not e.operations and (e.id, e.epoch) not in self._tried_at]
            for sandbox in idle[: max(_MOVES_AT_ONCE - moving, 0)]:
                self._tried_at[sandbox.id, sandbox.epoch] = now
                ids = (new_id(Kind.OPERATION, region) for _ in range(2))
                with isolated(sandbox):
                    await self._dispatcher.apply(sandbox, commands.Move(worker_id, *ids))
