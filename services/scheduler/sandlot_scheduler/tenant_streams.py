"""Copies tenants' events from the store into JetStream streams of their own.

A stream's last message says how far the copy has come, so one that is wiped fills again.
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
from sandlot_shared.bus.subjects import SCHEDULER
from sandlot_shared.retries import Routine
from sandlot_shared.settings import SchedulerSettings
from sandlot_shared.store import Store, history, tenants
from sandlot_shared.subscriptions import Filter, Place, cloud_event

log = structlog.get_logger()

_KEPT_FOR = timedelta(days=7)
_MOST_MESSAGES = 1_000_000
_MOST_CONSUMERS = 32
_BATCH = 200
_LOOK_EVERY_S = 2.0
_RECHECK_S = 30
_POSITION = "Sandlot-Position"


@dataclass
class _End:
    sequence: int
    position: int
    checked_at: float


class TenantStreams:
    def __init__(self, settings: SchedulerSettings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._bus: Bus | None = None
        self._ends: dict[str, _End] = {}
        self._tenants: set[str] = set()
        self._noticed: set[str] = set()
        self._looked_at = 0.0
        # Of the database's connections, most stay free for operations.
        self._turns = asyncio.Semaphore(2)
        self.routine = Routine("tenants' streams", self._look, _LOOK_EVERY_S)

    def notice(self, tenant_ids: set[str]) -> None:
        if ours := self._tenants & tenant_ids:
            self._noticed |= ours
            self.routine.nudge()

    async def run(self) -> None:
        try:
            await self.routine.run()
        finally:
            if self._bus:
                await self._bus.close()

    async def _look(self) -> None:
        wanted = await tenants.streams(self._store)
        self._tenants = set(wanted)
        if not (self._settings.nats_tenants_credentials_file and wanted):
            return
        bus = await self._connected()
        chosen, self._noticed = self._noticed, set()
        if time.monotonic() > self._looked_at + _LOOK_EVERY_S:
            chosen, self._looked_at = set(wanted), time.monotonic()
        await asyncio.gather(*(self._serve(bus, e, *wanted[e]) for e in chosen if e in wanted))

    async def _serve(self, bus: Bus, tenant_id: str, token: str, wanted: Filter | None) -> None:
        try:
            async with self._turns:
                if wanted:
                    await self._copy(bus, tenant_id, token, wanted)
                else:
                    await self._delete(bus, tenant_id)
                    await tenants.forget_stream(self._store, tenant_id)
        except Exception as error:
            self._ends.pop(tenant_id, None)
            log.info("a tenant's stream is read anew", tenant_id=tenant_id, error=repr(error))

    async def _delete(self, bus: Bus, tenant_id: str) -> None:
        self._ends.pop(tenant_id, None)
        with suppress(NotFoundError):
            await bus.jetstream.delete_stream(bus.subjects.tenant_stream(tenant_id))

    async def _connected(self) -> Bus:
        if self._bus is None:
            credentials = self._settings.nats_tenants_credentials_file
            bus = Bus(replace(self._settings, nats_credentials_file=credentials), SCHEDULER)
            bus.on_gap.append(self._ends.clear)
            await bus.connect()
            self._bus = bus
        return self._bus

    async def _copy(self, bus: Bus, tenant_id: str, token: str, wanted: Filter) -> None:
        end = self._ends.get(tenant_id)
        if end is None or end.checked_at + _RECHECK_S < time.monotonic():
            end = self._ends[tenant_id] = await self._find_end(bus, tenant_id, token)
        scan = await history.scan(self._store, tenant_id, wanted, Place(end.position), limit=_BATCH)
        for recorded in scan.events:
            event = cloud_event(recorded, self._store.region)
            headers = {
                # Of several schedulers, one wins. The others look for the end again.
                "Nats-Expected-Last-Sequence": str(end.sequence),
                "Content-Type": "application/cloudevents+json",
                _POSITION: str(recorded.position),
            }
            subject = bus.subjects.tenant_events(token, f"{event.subject}.{event.type}")
            ack = await bus.jetstream.publish(subject, msgspec.json.encode(event), headers=headers)
            end.sequence = ack.seq
        end.position = scan.reached.position
        if len(scan.events) == _BATCH:
            self.notice({tenant_id})

    async def _find_end(self, bus: Bus, tenant_id: str, token: str) -> _End:
        name = bus.subjects.tenant_stream(tenant_id)
        try:
            state = (await bus.jetstream.stream_info(name)).state
        except NotFoundError:
            made = await bus.jetstream.add_stream(
                name=name,
                subjects=[bus.subjects.tenant_events(token)],
                max_age=_KEPT_FOR.total_seconds(),
                max_msgs=_MOST_MESSAGES,
                max_consumers=_MOST_CONSUMERS,
                num_replicas=self._settings.stream_replicas,
            )
            state = made.state
        known = self._ends.get(tenant_id)
        if known and known.sequence == state.last_seq:
            position = known.position
        elif state.messages:
            last = await bus.jetstream.get_msg(name, state.last_seq)
            if not (text := (last.headers or {}).get(_POSITION, "")).isdecimal():
                await self._delete(bus, tenant_id)
                raise ValueError("its tenant has had a reply sent into it")
            position = int(text)
        else:
            since = datetime.now(UTC) - _KEPT_FOR
            position = await history.last_before(self._store, tenant_id, since)
        return _End(state.last_seq, position, time.monotonic())
