"""A real api and scheduler on real servers. The worker is simulated: it starts no VM."""

import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, suppress
from types import SimpleNamespace

import httpx
import msgspec
import nats.errors
import pytest
from msgspec.structs import replace

from sandlot_cli.stack.host.ports import free_port
from sandlot_shared.bus import subjects
from sandlot_shared.bus.heartbeats import encode_heartbeat
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Capture, Failure
from sandlot_shared.protocol.messages import Heartbeat, HeartbeatReply, Order, Phase, Report
from sandlot_shared.protocol.transfers import SnapshotterOrder, Transfer, Transferred
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import variable_name
from sandlot_shared.store import open_store
from sandlot_shared.store.config import tenants
from tests.store.samples import STATUS
from tests.support import DIRECT

CAPTURE = Capture(frozen_ms=1, architecture="x86_64", compatibility="here", platform="some CPU")


@pytest.fixture
def database_url(servers):
    return servers.new_database()


@pytest.fixture
async def store(database_url, bus):
    opened = await open_store(database_url, bus.subjects.region)
    yield opened
    await opened.close()


async def until(condition):
    async with asyncio.timeout(120):
        while not (found := await condition()):
            await asyncio.sleep(0.05)
    return found


class SimulatedWorker:
    """Reports each order done, as a worker and as its snapshotter."""

    def __init__(self, bus, database_id, slots, name="w"):
        self._name = name
        self._bus, self._database_id = bus, database_id
        self.status = replace(STATUS, slots=slots, memory_mib=2**20, mounts_volumes=True)
        self._held = {}
        self.orders = []
        self.snapshotter_orders = []
        self.has_cold_cache = False
        self.has_no_bucket = False
        self.is_deaf_to = None
        self.reply = None

    async def run(self):
        bus, names = self._bus, self._bus.subjects
        async with asyncio.TaskGroup() as tasks:
            for stream, consumer, kind, handle in (
                (names.order_stream, subjects.worker_name(self._name), Order, self._obey),
                (
                    names.transfer_stream,
                    subjects.snapshotter_name(self._name),
                    SnapshotterOrder,
                    self._move,
                ),
            ):
                tasks.create_task(bus.consume(stream, consumer, kind, handle))
            while True:
                await self._beat()
                await asyncio.sleep(1 if self.reply else 0.1)

    async def _beat(self):
        held = list(self._held.values())
        heartbeat = Heartbeat(status=self.status, holdings=held, database_id=self._database_id)
        with suppress(nats.errors.Error):
            subject = self._bus.subjects.heartbeats(self._name)
            answer = await self._bus.ask(subject, encode_heartbeat(heartbeat), 10)
            self.reply = msgspec.json.decode(answer, type=HeartbeatReply)

    async def _obey(self, _, order):
        if order.sandbox_id == self.is_deaf_to:
            return
        self.orders.append(order)
        report = self._held[order.sandbox_id] = Report(
            sandbox_id=order.sandbox_id,
            epoch=order.epoch,
            version=order.version,
            phase=order.goal,
            instance=order.instance,
            capture=CAPTURE if order.capture else None,
            volume_layers=tuple(e.capture for e in order.volumes if e.capture) or None,
            source="warm_pool",
            lacks_layer=self.has_cold_cache and order.start is not None,
        )
        if order.goal == Phase.GONE:
            del self._held[order.sandbox_id]
        await self._bus.post(self._bus.subjects.reports(self._name), report)

    async def _move(self, _, order):
        self.snapshotter_orders.append(order)
        if isinstance(order, Transfer):
            self.has_cold_cache &= order.direction != "fetch"
            same = ("direction", "sandbox_id", "operation_id", "layer_id")
            done = Transferred(**{field: getattr(order, field) for field in same})
            done = replace(done, is_encrypted=self.status.encrypts_layers)
            if self.has_no_bucket:
                done = replace(done, failure=Failure(Cause.STORE_UNREACHABLE, "no bucket"))
            await self._bus.post(self._bus.subjects.transfer_reports(self._name), done)


@pytest.fixture
def region(servers, database_url, store, bus, tmp_path):
    """Starts one, with these settings, and gives a client with the key of a tenant."""
    name, port = bus.subjects.region, free_port()
    keys.write_key(tmp_path / "key", key := keys.new_key())
    common = {
        "region": name,
        "nats_url": servers.nats_url,
        "database_url": database_url,
        "encryption_key_file": tmp_path / "key",
        "listen": f"127.0.0.1:{port}",
    }

    def start(service, settings, cleanup):
        credentials = servers.credentials(getattr(subjects, f"{service}_permissions")(name))
        settings = common | settings | {"nats_credentials_file": credentials}
        environ = os.environ | {variable_name(k): str(value) for k, value in settings.items()}
        log = cleanup.enter_context(open(tmp_path / f"{service}.log", "w"))  # noqa: SIM115
        argv = [sys.executable, "-m", f"sandlot_{service}"]
        process = cleanup.enter_context(subprocess.Popen(argv, env=environ, stderr=log))
        cleanup.callback(process.kill)

    @asynccontextmanager
    async def running_region(slots=1000, services=("api", "scheduler"), **settings):
        tenant_id = await tenants.ensure_tenant(store, "acme")
        secret = (await tenants.issue_key(store, tenant_id)).key
        headers = {"Authorization": f"Bearer {secret}", "X-API-Key": secret}
        api = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120, **DIRECT
        )
        worker = SimulatedWorker(bus, store.database_id, slots)

        async def is_ready():
            with suppress(httpx.TransportError):
                has_worker = worker.reply or "scheduler" not in services
                return has_worker and (await api.get("/v1/sandboxes")).is_success

        with ExitStack() as cleanup:
            for service in services:
                start(service, settings, cleanup)
            cleanup.callback(asyncio.create_task(worker.run()).cancel)
            async with api:
                await until(is_ready)
                yield SimpleNamespace(api=api, worker=worker, tenant_id=tenant_id, key=key)

    return running_region
