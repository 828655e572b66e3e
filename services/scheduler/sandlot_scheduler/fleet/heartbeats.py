"""Answers workers' heartbeats, which renews their leases."""

import asyncio
from datetime import UTC, datetime, timedelta

import msgspec
import structlog
from msgspec.structs import replace
from nats.aio.msg import Msg

from sandlot_scheduler.delivery.topology import Topology
from sandlot_scheduler.fleet.egress_config import EgressConfigService
from sandlot_scheduler.fleet.reconciliation import Reconciler
from sandlot_shared.bus.connection import respond
from sandlot_shared.bus.subjects import Subjects, sender, worker_name
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol.messages import Heartbeat, HeartbeatReply
from sandlot_shared.runtime.background import Background
from sandlot_shared.runtime.settings import SchedulerSettings, pool_sizes
from sandlot_shared.store import Store
from sandlot_shared.store.config import revocations
from sandlot_shared.store.projections import layers, sandboxes, templates
from sandlot_shared.store.state import erasures, workers
from sandlot_shared.store.state.record import writing

log = structlog.get_logger()

# The lease's share of the grace period. The rest lets the worker freeze its VMs, and clocks drift.
_LEASE_SHARE = 2 / 3
# Fewer than the database's connections, so that heartbeats leave some for operations.
_AT_ONCE = 4


class Heartbeats:
    """One task per worker, so a slow reconciliation cannot delay another worker's lease renewal."""

    def __init__(
        self,
        settings: SchedulerSettings,
        store: Store,
        topology: Topology,
        reconciler: Reconciler,
        egress: EgressConfigService,
    ) -> None:
        self._settings = settings
        self._template_pools = pool_sizes(settings.template_pools)
        self._store = store
        self._topology = topology
        self._reconciler = reconciler
        self._egress = egress
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._latest: dict[str, Msg] = {}
        self._reconciling: set[str] = set()
        self._tasks = Background()

    async def receive(self, message: Msg) -> None:
        """A heartbeat that still waits for its turn is replaced by a newer one."""
        is_awaited = (worker_id := sender(message.subject)) in self._latest
        self._latest[worker_id] = message
        if not is_awaited:
            self._tasks.start(self._handle(worker_id))

    async def _handle(self, worker_id: str) -> None:
        try:
            async with self._slots:
                message = self._latest.pop(worker_id)
                if await revocations.is_worker_revoked(self._store, worker_id):
                    await self._refuse(worker_id, message)
                    return
                was_lost, out_of_sync, heartbeat = await self._answer(message)
            if worker_id not in self._reconciling:
                self._reconciling.add(worker_id)
                try:
                    await self._follow_up(worker_id, heartbeat, out_of_sync, was_lost)
                finally:
                    self._reconciling.discard(worker_id)
        except Exception as error:
            log.warning("a heartbeat was not handled", worker_id=worker_id, error=repr(error))

    async def _refuse(self, worker_id: str, message: Msg) -> None:
        # NATS checks no permission on a reply's subject, so the sender could name any.
        inbox = Subjects(self._settings.region).inbox(worker_name(worker_id))
        if message.reply.startswith(f"{inbox}."):
            await respond(message, msgspec.json.encode(HeartbeatReply("", 0, is_revoked=True)))

    async def _follow_up(
        self, worker_id: str, heartbeat: Heartbeat, out_of_sync: list[Sandbox], was_lost: bool
    ) -> None:
        await self._reconciler.reconcile(worker_id, out_of_sync, heartbeat)
        if was_lost:
            await workers.mark_returned(self._store, worker_id)
        if heartbeat.database_id == self._store.database_id and not heartbeat.leaving:
            async with self._slots:
                await self._reconciler.checkpoint_changed(worker_id, heartbeat)

    async def _answer(self, message: Msg) -> tuple[bool, list[Sandbox], Heartbeat]:
        store, worker_id = self._store, sender(message.subject)
        heartbeat = msgspec.json.decode(message.data, type=Heartbeat)
        reply = HeartbeatReply(store.database_id, self._settings.pool_size)
        reports = {report.sandbox_id: report for report in heartbeat.holdings}
        is_ours, stays = heartbeat.database_id == store.database_id, not heartbeat.leaving
        was_lost, out_of_sync = False, []
        if is_ours:
            grace = timedelta(seconds=self._settings.worker_grace_s)
            # This comes before the record is read, so that no VM is given up after that read.
            was_lost = await workers.record_heartbeat(
                store, worker_id, heartbeat.status, stays, grace, heartbeat.layers
            )
            await self._topology.ensure(worker_id)
        if is_ours and stays:
            out_of_sync = await sandboxes.out_of_sync(store, worker_id, heartbeat.holdings)
            reply = replace(
                reply,
                discard=await layers.unused(store, heartbeat.layers),
                erased_tenants=await erasures.among(store, heartbeat.cached_tenants),
                open_commands=await writing.open_on_worker(store, worker_id),
                template_pools=await templates.pools(store, self._template_pools),
                is_drained=heartbeat.status.draining and await workers.is_empty(store, worker_id),
                lease_s=self._settings.worker_grace_s * _LEASE_SHARE,
                answered_at=datetime.now(UTC),
                disowned={
                    each.id: report.epoch
                    for each in out_of_sync
                    if (report := reports.get(each.id))
                    and (each.reserved_on, each.epoch) != (worker_id, report.epoch)
                },
            )
        await respond(
            message, msgspec.json.encode(await self._egress.add_to_reply(reply, worker_id))
        )
        return was_lost and stays, out_of_sync, heartbeat
