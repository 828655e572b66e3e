"""The outbox: numbers committed events and publishes them to JetStream."""

import asyncio
from collections.abc import Callable
from itertools import compress

from sandlot_scheduler.topology import Topology
from sandlot_shared.bus.connection import Bus
from sandlot_shared.events import Recorded
from sandlot_shared.store import Store, history

_BATCH = 256


class Relay:
    def __init__(self, store: Store, bus: Bus, topology: Topology) -> None:
        self._store = store
        self._bus = bus
        self._topology = topology
        # Stored with the next numbering. After a crash the last batch goes out again.
        self.published = 0
        self.on_relayed: list[Callable[[list[Recorded]], None]] = []
        """Called with those events that no other relay has published first."""

    async def drain(self) -> None:
        await self._topology.ensure()
        while batch := await history.next_to_publish(self._store, self.published, _BATCH):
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
            if len(batch) < _BATCH:
                return
