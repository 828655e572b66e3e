"""Has a snapshotter delete from the object store what nothing refers to."""

import random
from datetime import timedelta

from sandlot_shared.bus.connection import Bus
from sandlot_shared.protocol.transfers import Collect, Collected
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.projections import layers
from sandlot_shared.store.state import workers


class Collector:
    def __init__(self, settings: SchedulerSettings, store: Store, bus: Bus) -> None:
        self._store = store
        self._bus = bus
        self._grace = timedelta(seconds=settings.collect_after_s)
        self._upload_time = timedelta(seconds=settings.transfer_timeout_s)

    async def sweep(self) -> None:
        for order in await layers.next_garbage(self._store, self._grace):
            await self._send(order)

    async def sweep_public(self) -> None:
        # An upload that began while a worker held the layer has ended by then.
        if order := await layers.public_garbage(self._store, self._grace + self._upload_time):
            await self._send(order)

    async def record(self, report: Collected) -> None:
        await layers.record_collected(self._store, report, self._upload_time)

    async def _send(self, order: Collect) -> None:
        """Any snapshotter will do. An order that gets no answer is given again."""
        if live := [worker for worker in await workers.list_workers(self._store) if worker.live]:
            subject = self._bus.subjects.transfers(random.choice(live).id)
            await self._bus.store_in_parts(subject, order)
