"""Answers workers' heartbeats, which renews their leases."""

import asyncio
from datetime import UTC, datetime, timedelta

import msgspec
import structlog
from msgspec.structs import replace
from nats.aio.msg import Msg

from sandlot_scheduler.egress import EgressDesk
from sandlot_scheduler.reconcile import Reconciler
from sandlot_scheduler.topology import Topology
from sandlot_shared.background import Background
from sandlot_shared.bus.subjects import sender
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.messages import Heartbeat, Report, Welcome
from sandlot_shared.settings import SchedulerSettings, pool_sizes
from sandlot_shared.store import Store, layers, sandboxes, templates, workers

log = structlog.get_logger()

# Of the grace period. The rest is the worker's time to freeze, and covers clocks that drift.
_LEASE_SHARE = 2 / 3
# Fewer than the database's connections, so that heartbeats leave some for operations.
_AT_ONCE = 4


class Heartbeats:
    """Each worker's have a task of their own, so that one's mending lets no other's lease lapse."""

    def __init__(
        self,
        settings: SchedulerSettings,
        store: Store,
        topology: Topology,
        reconciler: Reconciler,
        egress: EgressDesk,
    ) -> None:
        self._settings = settings
        self._template_pools = pool_sizes(settings.template_pools)
        self._store = store
        self._topology = topology
        self._reconciler = reconciler
        self._egress = egress
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._latest: dict[str, Msg] = {}
        self._mending: set[str] = set()
        self._tasks = Background()

    async def receive(self, message: Msg) -> None:
        """A heartbeat that still waits for its turn is replaced by a newer one."""
        is_awaited = (worker_id := sender(message.subject)) in self._latest
        self._latest[worker_id] = message
        if not is_awaited:
            self._tasks.start(self._handle(worker_id))

    async def _handle(self, worker_id: str) -> None:
        try:
            async with self._turns:
                was_lost, at_odds, reports = await self._answer(self._latest.pop(worker_id))
            if worker_id not in self._mending:
                self._mending.add(worker_id)
                try:
                    await self._reconciler.mend(worker_id, at_odds, reports)
                finally:
                    self._mending.discard(worker_id)
                if was_lost:
                    await workers.welcome_back(self._store, worker_id)
        except Exception as error:
            log.warning("a heartbeat was not handled", worker_id=worker_id, error=repr(error))

    async def _answer(self, message: Msg) -> tuple[bool, list[Sandbox], dict[str, Report]]:
        store, worker_id = self._store, sender(message.subject)
        heartbeat = msgspec.json.decode(message.data, type=Heartbeat)
        welcome = Welcome(store.database_id, self._settings.pool_size)
        reports = {report.sandbox_id: report for report in heartbeat.holdings}
        is_ours, stays = heartbeat.database_id == store.database_id, not heartbeat.leaving
        was_lost, at_odds = False, []
        if is_ours:
            grace = timedelta(seconds=self._settings.worker_grace_s)
            # Before the record is read: from here on, nothing on this worker can be lost.
            was_lost = await workers.note_heartbeat(
                store, worker_id, heartbeat.status, stays, grace, heartbeat.layers
            )
            await self._topology.ensure(worker_id)
        if is_ours and stays:
            at_odds = await sandboxes.at_odds(store, worker_id, heartbeat.holdings)
            welcome = replace(
                welcome,
                discard=await layers.unused(store, heartbeat.layers),
                template_pools=await templates.pools(store, self._template_pools),
                is_drained=heartbeat.status.draining
                and not await sandboxes.reserved_on(store, worker_id),
                lease_s=self._settings.worker_grace_s * _LEASE_SHARE,
                answered_at=datetime.now(UTC),
                disowned={
                    each.id: report.epoch
                    for each in at_odds
                    if (report := reports.get(each.id))
                    and (each.reserved_on, each.epoch) != (worker_id, report.epoch)
                },
            )
        await message.respond(msgspec.json.encode(await self._egress.equip(welcome, worker_id)))
        return was_lost and stays, at_odds, reports
