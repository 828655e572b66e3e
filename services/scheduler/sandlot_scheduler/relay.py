"""The outbox: numbers committed events and publishes them to JetStream."""

import asyncio

from sandlot_scheduler.topology import Topology
from sandlot_shared.bus.connection import Bus
from sandlot_shared.store import Store, history

_BATCH = 256


class Relay:
    def __init__(self, store: Store, bus: Bus, topology: Topology) -> None:
        self._store = store
        self._bus = bus
        self._topology = topology
        # Stored with the next numbering. After a crash the last batch goes out again.
        self._published = 0

    async def drain(self) -> None:
        await self._topology.ensure()
        while batch := await history.next_to_publish(self._store, self._published, _BATCH):
            subject = self._bus.subjects.event
            try:
                await asyncio.gather(
                    *(self._bus.store(subject(each.event.type), each, each.id) for each in batch)
                )
            except Exception:
                self._topology.doubt()
                raise
            self._published = batch[-1].position
            if len(batch) < _BATCH:
                return
