"""The worker's entry point: builds its parts, connects them, and runs its periodic tasks."""

import asyncio
import socket
import time
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

import structlog
from msgspec.structs import replace

from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import worker_name
from sandlot_shared.domain.built_ins import built_in_name
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import link_tls
from sandlot_shared.protocol.messages import Order
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.activity_buffer import ActivityBuffer
from sandlot_shared.runtime.authority import signing_seed
from sandlot_shared.runtime.retries import PeriodicTask, retry_forever
from sandlot_shared.runtime.service import abort_service, listen_on, run_service
from sandlot_shared.runtime.settings import (
    EgressSettings,
    HostSettings,
    SettingsError,
    WorkerSettings,
    load,
)
from sandlot_worker.builds.builder import Builder
from sandlot_worker.builds.cache import StepCache
from sandlot_worker.builds.job import BuildServices
from sandlot_worker.builds.uploads import Uploads
from sandlot_worker.control.lease import Lease
from sandlot_worker.control.report_sender import ReportSender
from sandlot_worker.control.scheduler_client import SchedulerClient
from sandlot_worker.control.status_files import StatusFiles
from sandlot_worker.egress.controller import EgressController
from sandlot_worker.egress.gateway.messages import Configure
from sandlot_worker.egress.gateway.upstream import Upstream
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.prebuild import wait_for_prebuild
from sandlot_worker.microvm.vm_host import VmHost
from sandlot_worker.sandboxes.call_server import CallServer
from sandlot_worker.sandboxes.context import WorkerContext
from sandlot_worker.sandboxes.manager import SandboxManager
from sandlot_worker.sandboxes.records import RecordStore

log = structlog.get_logger()

_HEARTBEAT_S = 2.0
_MAKE_ROOM_S = 3.0
_RECLAIM_S = 5
_SAMPLE_S = 30.0
_TLS_HANDSHAKE_TIMEOUT_S = 10
_CLEAN_UP_S = 3600.0


class Worker:
    """Joins the fleet, adopts the VMs of the previous process, then serves orders and calls."""

    def __init__(self, settings: WorkerSettings, host_settings: HostSettings, host: VmHost) -> None:
        self._worker_id = settings.worker_id
        self._host = host
        self._data_dir = host_settings.data_dir
        self._listener = listen_on(settings.worker_listen, "SANDLOT_WORKER_LISTEN")
        self._bus = Bus(settings, worker_name(settings.worker_id))
        is_local = ip_address(self._listener.getsockname()[0]).is_loopback
        self._uses_tls = not is_local if settings.worker_tls is None else settings.worker_tls
        address = _advertised(self._listener, settings.worker_advertise_host)
        address = link_tls.SCHEME * self._uses_tls + address
        self._scheduler = SchedulerClient(settings, host_settings, self._bus, host, address)
        self._records = RecordStore(host_settings.data_dir)
        self._database_id = self._records.database_id()
        self._key = keys.read_key(settings.worker_key_file)
        self._activity = ActivityBuffer(self._scheduler.send_activity)
        self._reports = ReportSender(self._key, self._scheduler.send_activity)
        self._heartbeat = PeriodicTask("heartbeat", self._send_heartbeat, _HEARTBEAT_S)
        fetch_secrets = partial(self._scheduler.fetch_secrets, self._key)
        self._egress = EgressController(
            self._activity.add_rate_limited, fetch_secrets, self._heartbeat.nudge
        )
        self._lease = Lease(self._on_lease_change)
        self._uploads = Uploads(host.layout.uploads, host.space.require_space)
        self._step_cache = StepCache(host.layout.steps, settings.build_cache_gib * 1024**3)
        build_services = BuildServices(
            host=host,
            egress=self._egress,
            activity=self._activity,
            cache=self._step_cache,
            uploads=self._uploads,
            worker_key=self._key,
            fetch_secrets=fetch_secrets,
            private_registries=settings.private_registries.lower().replace(",", " ").split(),
            region=settings.region,
        )
        context = WorkerContext(
            host=host,
            builder=Builder(build_services),
            uploads=self._uploads,
            egress=self._egress,
            lease=self._lease,
            activity=self._activity,
            reports=self._reports,
            records=self._records,
            worker_key=self._key,
        )
        self._sandboxes = SandboxManager(context, self._scheduler.report)
        self._call_server = CallServer(
            self._sandboxes, self._egress, self._uploads, self._reports, self._key
        )
        self._templates_to_prepare = settings.prepare_templates.replace(",", " ").split()
        self._certificate = ""
        self._pool_size = 0
        self._status_files = StatusFiles(host_settings.data_dir)
        self._was_drained = False
        self._foreign_database = asyncio.Event()

    async def run(self) -> None:
        await self._bus.connect()
        try:
            # Check the database before adoption clears anything away. The data folder may hold the
            # sandboxes of another database.
            await retry_forever("finding the scheduler", self._join)
            self._check_database()
            async with asyncio.TaskGroup() as tasks:
                configuration = Configure(signing_seed(self._key), self._certificate)
                tasks.create_task(self._egress.run(configuration))
                tasks.create_task(self._activity.run())
                tasks.create_task(self._reports.task.run())
                await self._sandboxes.adopt()
                tasks.create_task(self._exit_to_remount())
                tasks.create_task(self._host.monitor.watch(self._heartbeat.nudge))
                tasks.create_task(PeriodicTask("making room", self._make_room, _MAKE_ROOM_S).run())
                await self._prepare_base()
                await self._work()
        finally:
            await self._sandboxes.stop()
            await self._scheduler.leave(self._database_id)
            await self._bus.close()

    async def _prepare_base(self) -> None:
        """Builds the default base snapshot, unless the host is short of disk or memory.

        Such a worker must still start, so that it can take the orders that free some.
        """
        try:
            await self._host.prepare_base(Size())
        except Failed as failure:
            if failure.cause not in (Cause.HOST_DISK_FULL, Cause.HOST_OUT_OF_MEMORY):
                raise
            log.warning("starting without a base snapshot", why=failure.message)

    async def _prepare_templates(self) -> None:
        """A failure is only logged, since the template's first use tries again and reports it."""
        for name in filter(None, map(built_in_name, self._templates_to_prepare)):
            with suppress(Failed):
                await self._host.prepare_built_in(name, log.info)

    async def _work(self) -> None:
        """Serves calls and orders. Raises if the scheduler turns out to have another database."""
        tls = link_tls.server_context(self._key) if self._uses_tls else None
        server = await asyncio.start_server(
            self._call_server.serve,
            sock=self._listener,
            ssl=tls,
            ssl_handshake_timeout=_TLS_HANDSHAKE_TIMEOUT_S if tls else None,
        )
        self._bus.on_gap.append(self._heartbeat.nudge)
        await retry_forever("heartbeat", self._send_heartbeat)
        # A full disk must not stop the worker from serving its sandboxes.
        with suppress(OSError):
            self._status_files.working.touch()
        log.info("working", vmm=self._host.vmm_name, accelerator=self._host.accelerator)
        stream, consumer = self._bus.subjects.order_stream, worker_name(self._worker_id)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._heartbeat.run())
                tasks.create_task(self._report_pool_changes())
                tasks.create_task(self._prepare_templates())
                tasks.create_task(
                    PeriodicTask("usage", self._sandboxes.sample_usage, _SAMPLE_S).run()
                )
                tasks.create_task(
                    PeriodicTask("reclaiming", self._host.reclaim_memory, _RECLAIM_S).run()
                )
                tasks.create_task(PeriodicTask("tidying", self._clean_up, _CLEAN_UP_S).run())
                tasks.create_task(self._bus.consume(stream, consumer, Order, self._on_order))
                await self._foreign_database.wait()
                self._check_database()
        finally:
            server.close()

    async def _join(self) -> None:
        """Sends the first heartbeat, to learn the database's id and the region's configuration.

        This heartbeat names no database, so the scheduler places nothing here before the worker can
        start VMs.
        """
        reply = await self._scheduler.heartbeat([], {}, None)
        self._pool_size = reply.pool_size
        self._certificate = reply.worker_certificate
        self._host.set_root_certificate(reply.root_certificate)
        self._egress.set_host_lists(reply.host_lists)
        if self._database_id is None:
            self._records.remember_database(reply.database_id)
            self._database_id = reply.database_id
        elif self._database_id != reply.database_id:
            self._foreign_database.set()

    def _check_database(self) -> None:
        if self._foreign_database.is_set():
            raise SettingsError(
                f"{self._data_dir} holds the sandboxes of another database ({self._database_id}), "
                "so nothing in it was touched; use that database, or another data folder. "
                "After a restore from a backup, empty it with `sandlot down --purge`"
            )

    async def _send_heartbeat(self) -> None:
        self._size_pool()
        self._scheduler.is_draining = self._status_files.leaving.exists()
        asked_at = time.monotonic()
        reply = await self._scheduler.heartbeat(
            self._sandboxes.holdings(),
            self._sandboxes.starting(),
            self._database_id,
            cached_tenants=self._step_cache.tenants(),
        )
        self._pool_size = reply.pool_size
        if reply.database_id != self._database_id:
            self._foreign_database.set()
            return
        self._lease.renew(asked_at, reply)
        self._egress.set_lease(self._lease.until, self._sandboxes.fenced())
        self._egress.set_host_lists(reply.host_lists)
        self._sandboxes.save_activity()
        self._sandboxes.repair_records(reply.open_commands)
        self._answer_drain(reply.is_drained and not self._sandboxes.live_sizes())
        room = (
            self._scheduler.room_for_pool(self._sandboxes.live_sizes())
            - self._scheduler.pool_target
        )
        self._host.set_template_pools(reply.template_pools, max(room, 0))
        self._step_cache.erase(reply.erased_tenants)
        await self._host.evict_layers(reply.discard)

    def _answer_drain(self, is_drained: bool) -> None:
        """Marks the worker as empty once two heartbeat replies in a row say that it is drained.

        One is not enough, because a placement may have been under way when it was sent.
        """
        if is_drained and self._was_drained:
            self._status_files.empty.touch()
        elif self._was_drained:
            self._status_files.empty.unlink(missing_ok=True)
        self._was_drained = is_drained

    def _size_pool(self) -> None:
        target = min(self._pool_size, self._scheduler.room_for_pool(self._sandboxes.live_sizes()))
        if target != self._scheduler.pool_target:
            self._scheduler.pool_target = target
            self._host.set_pool(Size(), target)

    async def _report_pool_changes(self) -> None:
        """Sends an early heartbeat when an empty pool gains a clone, and when the pool is full.

        A claim sends none, because the heartbeat would compete with that create for the CPU.
        """
        was_empty = True
        while True:
            await self._host.pool_changed.wait()
            self._host.pool_changed.clear()
            if was_empty or self._host.pool_ready >= self._scheduler.pool_target:
                self._heartbeat.nudge()
            was_empty = not self._host.pool_ready

    def _on_lease_change(self) -> None:
        self._sandboxes.follow_lease()

    async def _on_order(self, _subject: str, order: Order) -> None:
        if order.database_id == self._database_id:
            self._sandboxes.accept(order)
        else:
            log.error("ignored an order from another database", sandbox_id=order.sandbox_id)

    async def _make_room(self) -> None:
        await self._host.make_room(partial(self._step_cache.trim, 0))

    async def _exit_to_remount(self) -> None:
        """Exits once a read-only datastore can be repaired.

        The next worker process mounts the datastore again as it starts, while nothing else uses it.
        """
        while not self._host.space.needs_remount:
            await asyncio.sleep(_MAKE_ROOM_S)
        # Leave time to report each sandbox as failed, with the real cause.
        await asyncio.sleep(_HEARTBEAT_S)
        abort_service("the datastore has turned read-only, and must be mounted anew")

    async def _clean_up(self) -> None:
        await asyncio.to_thread(self._records.forget_old)
        self._uploads.forget_old()


def _advertised(listener: socket.socket, host: str | None) -> str:
    """The address at which the api reaches this worker."""
    bound, port = listener.getsockname()[:2]
    if host is None and bound in ("0.0.0.0", "::"):
        raise SettingsError("a worker that listens everywhere needs SANDLOT_WORKER_ADVERTISE_HOST")
    return f"{host or bound}:{port}"


async def serve(settings: WorkerSettings) -> None:
    host_settings = load(HostSettings)
    # Emulation is off unless it was asked for. `sandlot up` asks for it when it knows that nobody
    # else can reach this host.
    host_settings = replace(host_settings, allow_emulation=bool(host_settings.allow_emulation))
    # Validate the gateway's settings here. Otherwise a wrong one would crash the gateway, and the
    # worker would restart it for ever.
    Upstream(load(EgressSettings))
    await wait_for_prebuild(host_settings)
    try:
        host = await VmHost.open(host_settings, log.info)
    except HostError as error:
        raise SettingsError(str(error)) from None
    status_files = StatusFiles(host_settings.data_dir)
    try:
        status_files.clear()
        await Worker(settings, host_settings, host).run()
    finally:
        status_files.working.unlink(missing_ok=True)
        await host.close()


def main() -> None:
    run_service("worker", WorkerSettings, serve)
