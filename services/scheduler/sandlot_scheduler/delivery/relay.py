"""Numbers committed events, and publishes those that their committer did not.

Whoever commits an event publishes it without a receipt, so a crash or an outage of NATS can lose
the message. The relay follows the log and sends each event that it has not seen JetStream store.
Activity has no id until it is numbered, so only the relay publishes it. No request waits for any
of this.

A relay looks once a period, and at once for an event that a listener waits for. Every scheduler
runs one, but one that finds its batch done by another stands by: it keeps to the period until it is
the first again. So the relays do not all read every event.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import msgspec
from nats.aio.msg import Msg
from nats.js.api import Header

from sandlot_scheduler.delivery.topology import Topology
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.events import EventPublisher
from sandlot_shared.domain.events import Recorded
from sandlot_shared.domain.id_kinds import Kind, kind_of
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store import Store
from sandlot_shared.store.log import outbox

_BATCH = 256
# The database shows an event before its committer has published it. So the relay waits this long
# to see a fresh one stored, before it takes it for lost.
_ON_ITS_WAY_S = 0.1
_FRESH = timedelta(seconds=2)
# An event whose id is forgotten is sent again, and JetStream drops it as a duplicate.
_MAX_REMEMBERED_IDS = 50_000

Listener = Callable[[list[Recorded]], None]


class _Envelope(msgspec.Struct):
    tenant_id: str


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class Relay:
    def __init__(
        self,
        store: Store,
        bus: Bus,
        topology: Topology,
        period_s: float,
        listeners: Sequence[Listener] = (),
        is_followed: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """Of all the relays in a region, only one tells its `listeners` of a given event.

        `is_followed` says whether any of them waits for the events of the tenant with this id.
        """
        self._is_followed = is_followed
        self._store = store
        self._bus = bus
        self._publisher = EventPublisher(bus)
        self._topology = topology
        self._listeners = listeners
        self._task = PeriodicTask("relay", self.drain, period_s)
        self._stored_ids: OrderedDict[str, None] = OrderedDict()
        self._awaited_ids: set[str] = set()
        self._none_awaited = asyncio.Event()
        self._stands_by = False

    async def run(self) -> None:
        await self._bus.client.subscribe(self._bus.subjects.stored_event(), cb=self._on_stored)
        await self._task.run()

    def nudge(self) -> None:
        self._task.nudge()

    async def drain(self) -> None:
        await self._topology.ensure()
        while batch := await outbox.pending(self._store, _BATCH):
            await self._wait_for_committers(batch)
            await self._publish([each for each in batch if each.id not in self._stored_ids])
            before = await outbox.mark_published(self._store, batch[-1].position)
            ours = [each for each in batch if each.position > before]
            self._stands_by = not ours
            if self._stands_by:
                return
            for listener in self._listeners:
                listener(ours)
            if len(batch) < _BATCH:
                return

    async def _wait_for_committers(self, batch: list[Recorded]) -> None:
        """Only the relay publishes activity and changes of configuration."""
        since = datetime.now(UTC) - _FRESH
        self._awaited_ids = {
            each.id
            for each in batch
            if each.id not in self._stored_ids
            and each.version
            and each.at > since
            and kind_of(each.stream_id) != Kind.CHANGE
        }
        if self._awaited_ids:
            self._none_awaited.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_ON_ITS_WAY_S):
                    await self._none_awaited.wait()

    async def _publish(self, missing: list[Recorded]) -> None:
        try:
            await asyncio.gather(*map(self._publisher.publish_confirmed, missing))
        except Exception:
            self._topology.invalidate()
            raise

    async def _on_stored(self, message: Msg) -> None:
        event_id = (message.headers or {}).get(Header.MSG_ID, "")
        self._stored_ids[event_id] = None
        if len(self._stored_ids) > _MAX_REMEMBERED_IDS:
            self._stored_ids.popitem(last=False)
        self._awaited_ids.discard(event_id)
        if not self._awaited_ids:
            self._none_awaited.set()
        if not self._stands_by and self._is_followed(_decode_envelope(message.data).tenant_id):
            self.nudge()
