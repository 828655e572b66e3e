"""Copies tenants' events from the store into JetStream streams of their own.

A stream's last message carries the position up to which it is copied. There is no other cursor, so
a stream that is wiped fills again.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import msgspec
import structlog
from msgspec.structs import replace
from nats.js.errors import NotFoundError

from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.sizes import MAX_MESSAGE_BYTES
from sandlot_shared.bus.subjects import SCHEDULER
from sandlot_shared.domain.events import Recorded
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Filter, Place, by_reference, cloud_event
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.config import revocations, tenants
from sandlot_shared.store.log import history

log = structlog.get_logger()

_RETENTION = timedelta(days=7)
_MAX_MESSAGES = 1_000_000
_MAX_CONSUMERS = 32
_BATCH = 200
_SWEEP_EVERY_S = 2.0
_RECHECK_S = 30
_POSITION = "Sandlot-Position"


@dataclass
class _Tail:
    sequence: int
    position: int
    checked_at: float


class TenantStreams:
    def __init__(self, settings: SchedulerSettings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._bus: Bus | None = None
        self._tails: dict[str, _Tail] = {}
        self._deleted: set[str] = set()
        self._tenants: set[str] = set()
        self._woken: set[str] = set()
        self._swept_at = 0.0
        # Leaves most of the database's connections to operations.
        self._database_slots = asyncio.Semaphore(2)
        self._task = PeriodicTask("tenants' streams", self._sweep, _SWEEP_EVERY_S)

    def follows(self, tenant_id: str) -> bool:
        return tenant_id in self._tenants

    def notice(self, events: list[Recorded]) -> None:
        self._wake({each.tenant_id for each in events})

    def _wake(self, tenant_ids: set[str]) -> None:
        if ours := self._tenants & tenant_ids:
            self._woken |= ours
            self._task.nudge()

    async def run(self) -> None:
        try:
            await self._task.run()
        finally:
            if self._bus:
                await self._bus.close()

    async def _sweep(self) -> None:
        wanted = await tenants.streams(self._store)
        self._tenants = set(wanted)
        if not self._settings.nats_tenants_credentials_file:
            return
        chosen, self._woken = self._woken, set()
        if time.monotonic() > self._swept_at + _SWEEP_EVERY_S:
            chosen, self._swept_at = set(wanted), time.monotonic()
            await self._delete_revoked()
        if wanted:
            bus = await self._connected()
            await asyncio.gather(*(self._sync(bus, e, wanted[e]) for e in chosen if e in wanted))

    async def _delete_revoked(self) -> None:
        """Every scheduler does this, since it may have made a stream again before it knew."""
        for reader in await revocations.names(self._store, "reader"):
            if reader not in self._deleted:
                await self._delete(await self._connected(), reader)
                self._deleted.add(reader)

    async def _sync(self, bus: Bus, tenant_id: str, stream: tenants.TenantStream) -> None:
        try:
            async with self._database_slots:
                if stream.wanted:
                    await self._copy(bus, tenant_id, stream.reader, stream.token, stream.wanted)
                else:
                    await self._delete(bus, stream.reader)
                    await tenants.clear_stream(self._store, tenant_id)
        except Exception as error:
            self._tails.pop(stream.reader, None)
            log.info("copying to a tenant's stream failed", tenant_id=tenant_id, error=repr(error))

    async def _delete(self, bus: Bus, reader: str) -> None:
        self._tails.pop(reader, None)
        with suppress(NotFoundError):
            await bus.jetstream.delete_stream(bus.subjects.tenant_stream(reader))

    async def _connected(self) -> Bus:
        if self._bus is None:
            credentials = self._settings.nats_tenants_credentials_file
            bus = Bus(replace(self._settings, nats_credentials_file=credentials), SCHEDULER)
            bus.on_gap.extend([self._tails.clear, self._deleted.clear])
            await bus.connect()
            self._bus = bus
        return self._bus

    async def _copy(
        self, bus: Bus, tenant_id: str, reader: str, token: str, wanted: Filter
    ) -> None:
        tail = self._tails.get(reader)
        if tail is None or tail.checked_at + _RECHECK_S < time.monotonic():
            tail = self._tails[reader] = await self._find_tail(bus, tenant_id, reader, token)
        scan = await history.scan(
            self._store,
            tenant_id,
            wanted,
            Place(tail.position),
            limit=_BATCH,
            max_bytes=wire.MAX_PAGE_BYTES,
        )
        for stored in scan.events:
            event = cloud_event(stored, self._store.region)
            headers = {
                # If schedulers race, one publish succeeds. The others fail and reread the tail.
                "Nats-Expected-Last-Sequence": str(tail.sequence),
                "Content-Type": "application/cloudevents+json",
                _POSITION: str(stored.position),
            }
            subject = bus.subjects.tenant_events(token, f"{event.subject}.{event.type}")
            if len(payload := msgspec.json.encode(event)) > MAX_MESSAGE_BYTES:
                payload = by_reference(event, self._store.region, stored.position)
            ack = await bus.jetstream.publish(subject, payload, headers=headers)
            tail.sequence = ack.seq
        tail.position = scan.reached.position
        if scan.has_more:
            self._wake({tenant_id})

    async def _find_tail(self, bus: Bus, tenant_id: str, reader: str, token: str) -> _Tail:
        name = bus.subjects.tenant_stream(reader)
        try:
            state = (await bus.jetstream.stream_info(name)).state
        except NotFoundError:
            made = await bus.jetstream.add_stream(
                name=name,
                subjects=[bus.subjects.tenant_events(token)],
                max_age=_RETENTION.total_seconds(),
                max_msgs=_MAX_MESSAGES,
                max_consumers=_MAX_CONSUMERS,
                num_replicas=self._settings.stream_replicas,
            )
            state = made.state
        known = self._tails.get(reader)
        if known and known.sequence == state.last_seq:
            position = known.position
        elif state.messages:
            last = await bus.jetstream.get_msg(name, state.last_seq)
            if not (text := (last.headers or {}).get(_POSITION, "")).isdecimal():
                await self._delete(bus, reader)
                raise ValueError("the stream's last message is not ours, so the stream was deleted")
            position = int(text)
            if await history.last_kept(self._store, position) is not None:
                await self._delete(bus, reader)
                raise ValueError("the stream held events that a restore undid, so it was deleted")
        else:
            since = datetime.now(UTC) - _RETENTION
            position = await history.last_before(self._store, tenant_id, since)
        return _Tail(state.last_seq, position, time.monotonic())
