"""The worker's process."""

import asyncio
import socket
import time
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

import msgspec
import structlog
from nats.aio.msg import Msg

from sandlot_shared import keys, link_tls
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import worker_name
from sandlot_shared.egress.authority import signing_seed
from sandlot_shared.ids import Kind, is_id
from sandlot_shared.messages import Expected, Order
from sandlot_shared.retries import Routine, persist
from sandlot_shared.service import listen_on, run_service
from sandlot_shared.settings import (
    EgressSettings,
    HostSettings,
    SettingsError,
    WorkerSettings,
    load,
)
from sandlot_shared.sizes import Size
from sandlot_worker.berths import Berths
from sandlot_worker.builds.builder import Workshop
from sandlot_worker.builds.cache import StepCache
from sandlot_worker.builds.uploads import Uploads
from sandlot_worker.egress.warden import Warden
from sandlot_worker.gate import Gate
from sandlot_worker.gateway.messages import Configure
from sandlot_worker.gateway.outside import Outside
from sandlot_worker.journal import Journal
from sandlot_worker.lease import Lease
from sandlot_worker.machines import Host, HostError, wait_for_groundwork
from sandlot_worker.presence import Presence
from sandlot_worker.records import Records
from sandlot_worker.status_files import StatusFiles

log = structlog.get_logger()

_HEARTBEAT_S = 2.0
_SAMPLE_S = 30.0
_TIDY_S = 3600.0


class Worker:
    def __init__(self, settings: WorkerSettings, host_settings: HostSettings, host: Host) -> None:
        self._worker_id = settings.worker_id
        self._host = host
        self._data_dir = host_settings.data_dir
        self._listener = listen_on(settings.worker_listen, "SANDLOT_WORKER_LISTEN")
        self._bus = Bus(settings, worker_name(settings.worker_id))
        is_local = ip_address(self._listener.getsockname()[0]).is_loopback
        self._uses_tls = not is_local if settings.worker_tls is None else settings.worker_tls
        address = _advertised(self._listener, settings.worker_advertise_host)
        address = link_tls.SCHEME * self._uses_tls + address
        self._presence = Presence(settings, host_settings, self._bus, host, address)
        self._records = Records(host_settings.data_dir)
        self._database_id = self._records.database_id()
        self._key = keys.read_key(settings.worker_key_file)
        self._journal = Journal(self._presence.send_activity)
        self._warden = Warden(self._journal.note, partial(self._presence.fetch_secrets, self._key))
        self._lease = Lease()
        self._uploads = Uploads(host.layout.uploads)
        workshop = Workshop(
            host=host,
            warden=self._warden,
            lease=self._lease,
            journal=self._journal,
            cache=StepCache(host.layout.steps, settings.build_cache_gib * 1024**3),
            uploads=self._uploads,
            worker_key=self._key,
            fetch_secrets=partial(self._presence.fetch_secrets, self._key),
            private_registries=settings.private_registries.lower().replace(",", " ").split(),
            region=settings.region,
        )
        self._berths = Berths(workshop, self._records, self._presence.report)
        self._gate = Gate(self._berths, self._warden, self._uploads, self._key)
        self._heartbeat = Routine("heartbeat", self._beat, _HEARTBEAT_S)
        self._warden.on_unknown_list = self._heartbeat.nudge
        self._lease.on_change = self._berths.follow_lease
        self._certificate = ""
        self._pool_size = 0
        self._status_files = StatusFiles(host_settings.data_dir)
        self._was_drained = False
        self._is_pool_empty = True
        self._foreign_database = asyncio.Event()

    async def run(self) -> None:
        await self._bus.connect()
        try:
            # Before anything is cleared: the folder may belong to another database.
            await persist("finding the scheduler", self._join)
            self._check_database()
            async with asyncio.TaskGroup() as tasks:
                configuration = Configure(signing_seed(self._key), self._certificate)
                tasks.create_task(self._warden.run(configuration))
                tasks.create_task(self._journal.run())
                await self._berths.adopt()
                await self._host.prepare_base(Size())
                await self._work()
        finally:
            await self._berths.stop()
            await self._presence.leave(self._database_id)
            await self._bus.close()

    async def _work(self) -> None:
        tls = link_tls.server_context(self._key) if self._uses_tls else None
        server = await asyncio.start_server(self._gate.serve, sock=self._listener, ssl=tls)
        self._bus.on_gap.append(self._heartbeat.nudge)
        self._host.on_pool_change = self._on_pool_change
        expected = self._bus.subjects.expected(self._worker_id)
        await self._bus.client.subscribe(expected, cb=self._on_expected)
        await persist("heartbeat", self._beat)
        with suppress(OSError):  # A full disk must not keep it from its sandboxes.
            self._status_files.working.touch()
        log.info("working", vmm=self._host.vmm_name, accelerator=self._host.accelerator)
        stream, consumer = self._bus.subjects.order_stream, worker_name(self._worker_id)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._heartbeat.run())
                tasks.create_task(Routine("usage", self._berths.sample_usage, _SAMPLE_S).run())
                tasks.create_task(Routine("tidying", self._tidy, _TIDY_S).run())
                tasks.create_task(self._bus.consume(stream, consumer, Order, self._on_order))
                await self._foreign_database.wait()
                self._check_database()
        finally:
            server.close()

    async def _join(self) -> None:
        """As a stranger, so that no sandbox is placed here before the worker can start one."""
        welcome = await self._presence.beat([], None)
        self._pool_size = welcome.pool_size
        self._certificate = welcome.worker_certificate
        self._host.have_guests_trust(welcome.root_certificate)
        self._warden.take_lists(welcome.host_lists)
        if self._database_id is None:
            self._records.remember_database(welcome.database_id)
            self._database_id = welcome.database_id
        elif self._database_id != welcome.database_id:
            self._foreign_database.set()

    def _check_database(self) -> None:
        if self._foreign_database.is_set():
            raise SettingsError(
                f"{self._data_dir} holds the sandboxes of another database ({self._database_id}), "
                "so nothing in it was touched; use that database, or another data folder"
            )

    async def _beat(self) -> None:
        self._size_pool()
        self._presence.is_draining = self._status_files.leaving.exists()
        asked_at = time.monotonic()
        welcome = await self._presence.beat(self._berths.holdings(), self._database_id)
        self._pool_size = welcome.pool_size
        if welcome.database_id != self._database_id:
            self._foreign_database.set()
            return
        self._lease.renew(asked_at, welcome)
        self._warden.take_lease(self._lease.until, self._berths.fenced())
        self._warden.take_lists(welcome.host_lists)
        self._berths.save_activity()
        self._answer_drain(welcome.is_drained and not self._berths.live_sizes())
        room = self._presence.room_for_pool(self._berths.live_sizes()) - self._presence.pool_target
        self._host.set_template_pools(welcome.template_pools, max(room, 0))
        await self._host.tidy_shelf(welcome.discard)

    def _answer_drain(self, is_drained: bool) -> None:
        """Only at the second time: a placement may have been under way at the first."""
        if is_drained and self._was_drained:
            self._status_files.empty.touch()
        elif self._was_drained:
            self._status_files.empty.unlink(missing_ok=True)
        self._was_drained = is_drained

    def _size_pool(self) -> None:
        target = min(self._pool_size, self._presence.room_for_pool(self._berths.live_sizes()))
        if target != self._presence.pool_target:
            self._presence.pool_target = target
            self._host.set_pool(Size(), target)

    def _on_pool_change(self) -> None:
        was_empty, self._is_pool_empty = self._is_pool_empty, not self._host.pool_ready
        # Not for a claim, whose create would share the CPU with the heartbeat.
        if was_empty or self._host.pool_ready >= self._presence.pool_target:
            self._heartbeat.nudge()

    async def _on_expected(self, message: Msg) -> None:
        with suppress(msgspec.DecodeError):
            sandbox_id = msgspec.json.decode(message.data, type=Expected).sandbox_id
            # With two schedulers, the order can come first.
            if is_id(sandbox_id, Kind.SANDBOX) and not self._berths.get(sandbox_id):
                self._host.expect(sandbox_id)

    async def _on_order(self, _subject: str, order: Order) -> None:
        if order.database_id == self._database_id:
            self._berths.accept(order)
        else:
            log.error("passed over an order from another database", sandbox_id=order.sandbox_id)

    async def _tidy(self) -> None:
        await asyncio.to_thread(self._records.forget_old)
        self._uploads.forget_old()


def _advertised(listener: socket.socket, host: str | None) -> str:
    bound, port = listener.getsockname()[:2]
    if host is None and bound in ("0.0.0.0", "::"):
        raise SettingsError("a worker that listens everywhere needs SANDLOT_WORKER_ADVERTISE_HOST")
    return f"{host or bound}:{port}"


async def serve(settings: WorkerSettings) -> None:
    host_settings = load(HostSettings)
    # A wrong setting stops the worker, which would otherwise restart its gateway for ever.
    Outside(load(EgressSettings))
    await wait_for_groundwork(host_settings)
    try:
        host = await Host.open(host_settings, log.info)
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
