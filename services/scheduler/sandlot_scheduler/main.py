"""The scheduler's process: which message or timer sets off which step."""

import asyncio
from functools import partial

import asyncpg
import structlog
from nats.aio.msg import Msg

from sandlot_scheduler.controllers.ceilings import CeilingEnforcer
from sandlot_scheduler.controllers.deadlines import Deadlines
from sandlot_scheduler.controllers.encryption import Encryptor
from sandlot_scheduler.controllers.erasure import Eraser
from sandlot_scheduler.controllers.garbage import Collector
from sandlot_scheduler.controllers.layer_keys import LayerKeys
from sandlot_scheduler.controllers.orders import OrderSender
from sandlot_scheduler.controllers.record import RecordKeeper
from sandlot_scheduler.controllers.retention import Retention
from sandlot_scheduler.controllers.router import SLOW_TICK_S, TICK_S, Controllers
from sandlot_scheduler.delivery.relay import Listener, Relay
from sandlot_scheduler.delivery.tenant_streams import TenantStreams
from sandlot_scheduler.delivery.topology import Topology
from sandlot_scheduler.delivery.webhooks import WebhookDispatcher
from sandlot_scheduler.fleet.drains import Drainer
from sandlot_scheduler.fleet.egress_config import EgressConfigService
from sandlot_scheduler.fleet.failover import Failover
from sandlot_scheduler.fleet.heartbeats import Heartbeats
from sandlot_scheduler.fleet.reconciliation import Reconciler
from sandlot_scheduler.fleet.revocations import RevocationLists, RevokedWorkers
from sandlot_scheduler.metrics import Metrics
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.events import EventPublisher
from sandlot_shared.bus.subjects import EVENT_CONSUMERS, SCHEDULER, sender
from sandlot_shared.domain.commands import Observe, ObserveTransfer
from sandlot_shared.domain.events import Recorded
from sandlot_shared.protocol.messages import ActivityBatch, Report
from sandlot_shared.protocol.transfers import (
    Collected,
    Encrypted,
    Erased,
    Progress,
    SnapshotterReport,
    Transferred,
)
from sandlot_shared.runtime import keys, telemetry
from sandlot_shared.runtime.retries import PeriodicTask, retry_forever
from sandlot_shared.runtime.service import run_service
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store, open_store
from sandlot_shared.store.config import links, rekeying, secrets, webhooks
from sandlot_shared.store.log import activity, idempotency, outbox
from sandlot_shared.store.projections import layers
from sandlot_shared.store.state import (
    clear_layers,
    create_keys,
    erasures,
    progress,
    staging,
    token_holders,
)
from sandlot_shared.store.state.commands import end_lost

log = structlog.get_logger()

_TIDY_S = 600.0
_MOST_LAG_S = 10
# Steps that are under way together commit together. More would keep heartbeats waiting.
_STEPS_AT_ONCE = 128


class Scheduler:
    def __init__(self, settings: SchedulerSettings, store: Store, bus: Bus, key: bytes) -> None:
        self._settings = settings
        self._store = store
        self._bus = bus
        self._topology = Topology(bus, settings.stream_replicas)
        self._revocation_lists = RevocationLists(settings, store, bus)
        self._revoked = RevokedWorkers(store, bus, self._topology, self._revocation_lists.nudge)
        orders = OrderSender(settings, store, bus, key)
        self._controllers = Controllers(store, orders, Deadlines(settings, store, bus), key)
        reconciler = Reconciler(store, self._controllers, orders)
        self._webhook_dispatcher = WebhookDispatcher(settings, store, key)
        self._tenant_streams = TenantStreams(settings, store)
        listeners: list[Listener] = [self._webhook_dispatcher.notice, self._tenant_streams.notice]
        self._metrics = (
            Metrics(store) if settings.otlp_endpoint or settings.metrics_listen else None
        )
        if self._metrics:
            listeners.append(self._metrics.count)
        self._relay = Relay(store, bus, self._topology, TICK_S, listeners, self._is_followed)
        self._collector = Collector(settings, store, bus)
        self._encryption = PeriodicTask(
            "encryption", Encryptor(store, bus, LayerKeys(store, key)).sweep, SLOW_TICK_S
        )
        self._eraser = Eraser(settings, store, bus, self._controllers)
        self._record = RecordKeeper(settings, store, key)
        self._egress = EgressConfigService(store, key)
        self._heartbeats = Heartbeats(settings, store, self._topology, reconciler, self._egress)

    async def run(self) -> None:
        bus, subjects = self._bus, self._bus.subjects
        await retry_forever("creating streams", self._topology.ensure)
        await retry_forever("loading revocations", self._revoked.load)
        await bus.client.subscribe(subjects.heartbeats(), SCHEDULER, cb=self._heartbeats.receive)
        await bus.client.subscribe(subjects.ping, SCHEDULER, cb=self._on_ping)
        await bus.client.subscribe(subjects.secrets(), SCHEDULER, cb=self._egress.answer_secrets)
        failover = Failover(self._settings, self._store, bus, self._controllers)
        drainer = Drainer(self._store, self._controllers)
        enforcer = CeilingEnforcer(self._store, self._controllers)
        log.info("scheduling", region=self._settings.region)
        async with asyncio.TaskGroup() as tasks:
            for work in (
                self._relay.run(),
                *(task.run() for task in self._controllers.tasks),
                PeriodicTask("failover", failover.check, TICK_S).run(),
                PeriodicTask("drains", drainer.advance, TICK_S).run(),
                PeriodicTask("ceilings", enforcer.sweep, SLOW_TICK_S).run(),
                PeriodicTask("collection", self._collector.sweep, SLOW_TICK_S).run(),
                self._encryption.run(),
                PeriodicTask("erasures", self._eraser.sweep, SLOW_TICK_S).run(),
                PeriodicTask("lost commands", partial(end_lost, self._store), SLOW_TICK_S).run(),
                PeriodicTask("tidying", self._tidy, _TIDY_S).run(),
                Retention(self._settings, self._store).task.run(),
                self._record.task.run(),
                self._webhook_dispatcher.task.run(),
                self._tenant_streams.run(),
                self._revoked.task.run(),
                self._revocation_lists.run(),
                self._measure(),
                *(
                    bus.consume(
                        subjects.event_stream,
                        name,
                        Recorded,
                        self._controllers.on_event,
                        _STEPS_AT_ONCE,
                    )
                    for name in EVENT_CONSUMERS
                ),
                bus.consume(
                    subjects.report_stream, SCHEDULER, Report, self._on_report, _STEPS_AT_ONCE
                ),
                bus.consume(subjects.activity_stream, SCHEDULER, ActivityBatch, self._on_activity),
                bus.consume(
                    subjects.transfer_report_stream, SCHEDULER, SnapshotterReport, self._on_transfer
                ),
            ):
                tasks.create_task(work)

    def _is_followed(self, tenant_id: str) -> bool:
        """Those who read events through an api do not wait for the relay."""
        return self._webhook_dispatcher.follows(tenant_id) or self._tenant_streams.follows(
            tenant_id
        )

    async def _measure(self) -> None:
        if self._metrics:
            await PeriodicTask("metrics", self._metrics.measure, SLOW_TICK_S).run()

    async def _tidy(self) -> None:
        await idempotency.forget_old(self._store)
        await create_keys.prune_routings(self._store)
        await progress.prune(self._store)
        await staging.prune(self._store)
        await secrets.prune_transient(self._store)
        await webhooks.prune_deliveries(self._store)
        await links.prune(self._store)
        await token_holders.prune(self._store)
        await erasures.prune_removed_streams(self._store)
        await self._collector.sweep_public()

    async def _on_ping(self, message: Msg) -> None:
        """Answers with what keeps it from its work, if anything does."""
        try:
            async with asyncio.timeout(TICK_S):
                await self._bus.jetstream.stream_info(self._bus.subjects.order_stream)
                lag_s = await outbox.lag_s(self._store)
            trouble = f"its relay is {lag_s:.0f} s behind" if lag_s > _MOST_LAG_S else ""
        except Exception:
            trouble = "JetStream or the database does not answer it"
        await message.respond(trouble.encode())

    async def _on_report(self, subject: str, report: Report) -> None:
        if sender(subject) not in self._revoked:
            await self._controllers.on_report(Observe(sender(subject), report))

    async def _on_activity(self, subject: str, batch: ActivityBatch) -> None:
        if sender(subject) in self._revoked:
            return
        if batch.command_reports:
            await self._record.receive(sender(subject), batch.command_reports)
        if not batch.items:
            return
        try:
            await activity.append(self._store, sender(subject), batch.items)
        except asyncpg.DataError:
            # It would fail at every delivery, and one item must not cost the others' sandboxes.
            for item in batch.items:
                try:
                    await activity.append(self._store, sender(subject), [item])
                except asyncpg.DataError as error:
                    log.error("dropped activity", sandbox_id=item.sandbox_id, error=error.message)
        self._relay.nudge()

    async def _on_transfer(self, subject: str, report: SnapshotterReport) -> None:
        if sender(subject) in self._revoked:
            return
        match report:
            case Progress():
                await progress.record(self._store, report)
            case Collected():
                await self._collector.record(report)
            case Erased():
                await self._eraser.record(report)
            case Encrypted():
                await clear_layers.record(self._store, report)
                self._encryption.nudge()
            case Transferred():
                if report.direction == "store" and not (report.is_encrypted or report.failure):
                    await clear_layers.add(self._store, report.layer_id)
                await self._controllers.on_report(ObserveTransfer(sender(subject), report))
                await layers.record_public(self._store, report.public_layers)


async def serve(settings: SchedulerSettings) -> None:
    key = keys.read_key(settings.encryption_key_file)
    if settings.otlp_endpoint or settings.metrics_listen:
        telemetry.export_metrics(SCHEDULER, settings.otlp_endpoint, settings.metrics_listen)
    bus = Bus(settings, SCHEDULER)
    store = await open_store(
        settings.database_url, settings.region, patience_s=None, publisher=EventPublisher(bus)
    )
    await rekeying.require_key(store, key, settings.encryption_key_file)
    await bus.connect()
    try:
        await Scheduler(settings, store, bus, key).run()
    finally:
        await bus.close()
        store.pool.terminate()


def main() -> None:
    run_service("scheduler", SchedulerSettings, serve)
