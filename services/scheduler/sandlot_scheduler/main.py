"""The scheduler's process: which message or timer sets off which step."""

import asyncio
from functools import partial

import msgspec
import structlog
from nats.aio.msg import Msg

from sandlot_scheduler.collecting import Collector
from sandlot_scheduler.couriers import Couriers
from sandlot_scheduler.deadlines import Deadlines
from sandlot_scheduler.departures import Drains, Losses
from sandlot_scheduler.dispatch import Dispatcher
from sandlot_scheduler.egress import EgressDesk
from sandlot_scheduler.forking import Forker
from sandlot_scheduler.heartbeats import Heartbeats
from sandlot_scheduler.metrics import Metrics
from sandlot_scheduler.placing import Placer
from sandlot_scheduler.reconcile import Reconciler
from sandlot_scheduler.relay import Relay
from sandlot_scheduler.requests import Requests
from sandlot_scheduler.tenant_streams import TenantStreams
from sandlot_scheduler.topology import Topology
from sandlot_shared import keys, telemetry
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import SCHEDULER, sender
from sandlot_shared.events import Recorded
from sandlot_shared.lifecycle import commands
from sandlot_shared.messages import ActivityBatch, Appended, Report
from sandlot_shared.retries import Routine, persist
from sandlot_shared.service import run_service
from sandlot_shared.settings import SchedulerSettings
from sandlot_shared.store import (
    Store,
    activity,
    history,
    idempotency,
    layers,
    open_store,
    progress,
    secrets,
    staging,
    webhooks,
)
from sandlot_shared.transfers import Collected, Progress, SnapshotterReport, Transferred

log = structlog.get_logger()

# Deadlines are kept to this, and a lost nudge delays its work by no more.
_TICK_S = 1.0
_SLOW_TICK_S = 2.0
_TIDY_S = 600.0
_MOST_LAG_S = 10
# It would slow an operation that is under way, and a quick one's outcome takes its events along.
_NUMBERING_WAITS_S = 0.05


class Scheduler:
    def __init__(self, settings: SchedulerSettings, store: Store, bus: Bus, key: bytes) -> None:
        self._settings = settings
        self._store = store
        self._bus = bus
        self._topology = Topology(bus, settings.stream_replicas)
        self._dispatcher = Dispatcher(settings, store, bus, key)
        self._reconciler = Reconciler(store, self._dispatcher)
        self._relay = Relay(store, bus, self._topology, _TICK_S)
        self._couriers = Couriers(settings, store, key)
        self._tenant_streams = TenantStreams(settings, store)
        self._relay.on_relayed.append(self._on_relayed)
        placer = Placer(store, self._dispatcher)
        self._placing = Routine("placement", placer.place_waiting, _TICK_S)
        self._requests = Requests(store, self._dispatcher, placer)
        self._forker = Routine("forks", Forker(store, self._dispatcher, key).advance, _SLOW_TICK_S)
        self._collector = Collector(settings, store, bus)
        self._egress = EgressDesk(store, key)
        self._heartbeats = Heartbeats(
            settings, store, self._topology, self._reconciler, self._egress
        )
        self._dispatcher.on_fork = self._forker.nudge
        self._dispatcher.on_room = self._placing.nudge
        store.after_append.append(self._on_appended)
        store.append_by_relay = self._relay.append

    async def run(self) -> None:
        bus, subjects = self._bus, self._bus.subjects
        await persist("creating streams", self._topology.ensure)
        await bus.client.subscribe(subjects.appended, SCHEDULER, cb=self._on_announced)
        await bus.client.subscribe(subjects.heartbeats(), SCHEDULER, cb=self._heartbeats.receive)
        await bus.client.subscribe(subjects.ping, SCHEDULER, cb=self._on_ping)
        await bus.client.subscribe(subjects.secrets(), SCHEDULER, cb=self._egress.answer_secrets)
        deadlines = Deadlines(self._settings, self._store, bus, self._dispatcher)
        losses = Losses(self._settings, self._store, bus, self._dispatcher)
        drains = Drains(self._store, self._dispatcher)
        retention_s = self._settings.activity_retention_s
        expire_activity = partial(activity.forget_old, self._store, retention_s)
        log.info("scheduling", region=self._settings.region)
        async with asyncio.TaskGroup() as tasks:
            for work in (
                self._relay.run(),
                self._placing.run(),
                Routine("deadlines", deadlines.expire, _TICK_S).run(),
                Routine("timers", deadlines.fire_timers, _TICK_S).run(),
                self._forker.run(),
                Routine("losses", losses.look, _TICK_S).run(),
                Routine("drains", drains.advance, _TICK_S).run(),
                Routine("transfers", self._dispatcher.repeat_transfers, _SLOW_TICK_S).run(),
                Routine("collection", self._collector.sweep, _SLOW_TICK_S).run(),
                Routine("tidying", self._tidy, _TIDY_S).run(),
                Routine("retention", expire_activity, min(max(retention_s, 1), _TIDY_S)).run(),
                self._couriers.routine.run(),
                self._tenant_streams.run(),
                self._measure(),
                bus.consume(subjects.event_stream, SCHEDULER, Recorded, self._requests.take_up),
                bus.consume(subjects.report_stream, SCHEDULER, Report, self._on_report),
                bus.consume(subjects.activity_stream, SCHEDULER, ActivityBatch, self._on_activity),
                bus.consume(
                    subjects.transfer_report_stream, SCHEDULER, SnapshotterReport, self._on_transfer
                ),
            ):
                tasks.create_task(work)

    async def _measure(self) -> None:
        endpoint, listen = self._settings.otlp_endpoint, self._settings.metrics_listen
        if endpoint or listen:
            metrics = Metrics(self._store, lambda: self._relay.published)
            self._relay.on_relayed.append(metrics.count)
            await Routine("metrics", metrics.measure, _SLOW_TICK_S).run()

    async def _tidy(self) -> None:
        await idempotency.forget_old(self._store)
        await progress.forget_old(self._store)
        await staging.forget_old(self._store)
        await secrets.forget_unnamed(self._store)
        await webhooks.forget_old_deliveries(self._store)
        await self._collector.sweep_public()

    async def _on_announced(self, message: Msg) -> None:
        try:
            appended = msgspec.json.decode(message.data, type=Appended)
        except msgspec.DecodeError:  # From a newer api.
            appended = Appended()
        await self._on_appended(appended)

    async def _on_appended(self, appended: Appended) -> None:
        if request := appended.request:
            self._requests.expect(request)
            if appended.is_awaited:
                await self._relay.publish_early(request)
        if appended.is_awaited or appended.has_placement:
            asyncio.get_running_loop().call_later(_NUMBERING_WAITS_S, self._relay.nudge)
        else:
            self._relay.nudge()

    def _on_relayed(self, relayed: list[Recorded]) -> None:
        tenant_ids = {each.tenant_id for each in relayed}
        self._couriers.notice(tenant_ids)
        self._tenant_streams.notice(tenant_ids)

    async def _on_ping(self, message: Msg) -> None:
        """Answers with what keeps it from its work, if anything does."""
        try:
            async with asyncio.timeout(_TICK_S):
                await self._bus.jetstream.stream_info(self._bus.subjects.order_stream)
                lag_s = await history.outbox_lag_s(self._store, self._relay.published)
            trouble = f"its relay is {lag_s:.0f} s behind" if lag_s > _MOST_LAG_S else ""
        except Exception:
            trouble = "JetStream or the database does not answer it"
        await message.respond(trouble.encode())

    async def _on_report(self, subject: str, report: Report) -> None:
        await self._reconciler.record(commands.Observe(sender(subject), report))

    async def _on_activity(self, subject: str, batch: ActivityBatch) -> None:
        await activity.append(self._store, sender(subject), batch.items)

    async def _on_transfer(self, subject: str, report: SnapshotterReport) -> None:
        match report:
            case Progress():
                await progress.note(self._store, report)
            case Collected():
                await self._collector.record(report)
            case Transferred():
                await self._reconciler.record(commands.ObserveTransfer(sender(subject), report))
                await layers.note_public(self._store, report.public_layers)


async def serve(settings: SchedulerSettings) -> None:
    key = keys.read_key(settings.encryption_key_file)
    if settings.otlp_endpoint or settings.metrics_listen:
        telemetry.export_metrics(SCHEDULER, settings.otlp_endpoint, settings.metrics_listen)
    store = await open_store(settings.database_url, settings.region, patience_s=None)
    bus = Bus(settings, SCHEDULER)
    await bus.connect()
    try:
        await Scheduler(settings, store, bus, key).run()
    finally:
        await bus.close()
        store.pool.terminate()


def main() -> None:
    run_service("scheduler", SchedulerSettings, serve)
