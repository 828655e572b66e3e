"""The outbox: numbers committed events and publishes them to JetStream."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import compress

from sandlot_scheduler.topology import Topology
from sandlot_shared.background import afterwards
from sandlot_shared.bus.connection import Bus
from sandlot_shared.events import OperationEnded, Recorded
from sandlot_shared.retries import Routine
from sandlot_shared.store import Store, history
from sandlot_shared.store.statements import Statement

_BATCH = 256


class Relay:
    def __init__(self, store: Store, bus: Bus, topology: Topology, period_s: float) -> None:
        self._store = store
        self._bus = bus
        self._topology = topology
        self._routine = Routine("relay", self._drain, period_s)
        self._is_nudged = False
        self._is_appending = False
        self._numbered: list[Recorded] = []
        # Stored with the next numbering. After a crash the last batch goes out again.
        self.published = 0
        self.on_relayed: list[Callable[[list[Recorded]], None]] = []
        """Called with those events that no other relay has published first."""

    async def run(self) -> None:
        await self._routine.run()

    def nudge(self) -> None:
        self._is_nudged = True
        self._routine.nudge()

    async def publish_early(self, committed: Recorded) -> None:
        """A copy for whoever waits, out of turn. The event follows, numbered and in order."""
        await self._bus.hint(self._bus.subjects.event(committed.event.type), committed)

    async def append(self, statements: Sequence[Statement]) -> bool:
        """Numbers the events in their own commit, which spares whoever waits for them another.

        One at a time, since the numbering's lock would keep several from sharing a disk write.
        """
        if self._is_appending:
            return False
        self._is_appending = True
        told = max(self.published, self._numbered[-1].position if self._numbered else 0)
        try:
            self._numbered = await history.append_for_publishing(
                self._store, statements, self.published, _BATCH
            )
        finally:
            self._is_appending = False
        afterwards(self._routine.nudge)
        for each in self._numbered:
            if each.position > told and isinstance(each.event, OperationEnded):
                await self.publish_early(each)
        return True

    async def _drain(self) -> None:
        await self._topology.ensure()
        numbered, self._numbered = self._numbered, []
        if batch := [each for each in numbered if each.position > self.published]:
            await self._publish(batch)
            if len(numbered) < _BATCH and not self._is_nudged:
                return
        self._is_nudged = False
        while batch := await history.next_to_publish(self._store, self.published, _BATCH):
            await self._publish(batch)
            if len(batch) < _BATCH:
                return

    async def _publish(self, batch: list[Recorded]) -> None:
        subject = self._bus.subjects.event
        try:
            are_new = await asyncio.gather(
                *(self._bus.store(subject(each.event.type), each, each.id) for each in batch)
            )
        except Exception:
            self._topology.doubt()
            raise
        self.published = batch[-1].position
        for callback in self.on_relayed:
            callback(list(compress(batch, are_new)))
