"""Numbers committed events, and publishes those that their committer did not.

Whoever commits an event publishes it without a receipt, so a crash or an outage of NATS can lose
the message. The relay follows the log and sends each event that it has not seen JetStream store.
Activity has no id until it is numbered, so only the relay publishes it. No request waits for any
of this, and every scheduler runs a relay.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence

from nats.aio.msg import Msg
from nats.js.api import Header

from sandlot_scheduler.delivery.topology import Topology
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.events import EventPublisher
from sandlot_shared.domain.events import Recorded
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store import Store
from sandlot_shared.store.log import outbox

_BATCH = 256
# An event whose id is forgotten is sent again, and JetStream drops it as a duplicate.
_MAX_REMEMBERED_IDS = 10_000

Listener = Callable[[list[Recorded]], None]


class Relay:
    def __init__(
        self,
        store: Store,
        bus: Bus,
        topology: Topology,
        period_s: float,
        listeners: Sequence[Listener] = (),
    ) -> None:
        """Of all the relays in a region, only one tells its `listeners` of a given event."""
        self._store = store
        self._bus = bus
        self._publisher = EventPublisher(bus)
        self._topology = topology
        self._listeners = listeners
        self._task = PeriodicTask("relay", self.drain, period_s)
        self._stored_ids: OrderedDict[str, None] = OrderedDict()

    async def run(self) -> None:
        await self._bus.client.subscribe(self._bus.subjects.stored_event(), cb=self._on_stored)
        await self._task.run()

    def nudge(self) -> None:
        self._task.nudge()

    async def drain(self) -> None:
        await self._topology.ensure()
        while batch := await outbox.pending(self._store, _BATCH):
            await self._publish([each for each in batch if each.id not in self._stored_ids])
            before = await outbox.mark_published(self._store, batch[-1].position)
            if ours := [each for each in batch if each.position > before]:
                for listener in self._listeners:
                    listener(ours)
            if len(batch) < _BATCH:
                return

    async def _publish(self, missing: list[Recorded]) -> None:
        try:
            await asyncio.gather(*map(self._publisher.publish_confirmed, missing))
        except Exception:
            self._topology.invalidate()
            raise

    async def _on_stored(self, message: Msg) -> None:
        self._stored_ids[(message.headers or {}).get(Header.MSG_ID, "")] = None
        if len(self._stored_ids) > _MAX_REMEMBERED_IDS:
            self._stored_ids.popitem(last=False)
        self.nudge()
