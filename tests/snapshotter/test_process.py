"""The real process, on a real bus, with its own credentials."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from sandlot_shared.bus import subjects
from sandlot_shared.protocol.transfers import SnapshotterReport, Transferred
from sandlot_shared.runtime import keys
from sandlot_snapshotter.concurrency import SCALE
from tests.snapshotter.conftest import WORKER_KEY, transfer
from tests.snapshotter.layers import MIB


class Service:
    def __init__(self, bus, environ):
        self.bus, self.environ = bus, environ
        self.reports = {}
        self.start()

    def start(self):
        argv = [sys.executable, "-m", "sandlot_snapshotter"]
        self.process = subprocess.Popen(argv, env=os.environ | self.environ)

    async def note(self, message):
        report = msgspec.json.decode(message.data, type=SnapshotterReport)
        if isinstance(report, Transferred):
            self.reports[report.operation_id] = report

    async def ask(self, order):
        """Repeats the order as the scheduler does. None if the process dies."""
        async with asyncio.timeout(120):
            while True:
                await self.bus.store(self.bus.subjects.transfers("w"), order)
                for _ in range(50):
                    if order.operation_id in self.reports or self.process.poll() is not None:
                        return self.reports.get(order.operation_id)
                    await asyncio.sleep(0.02)

    def peak_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


@pytest.fixture
async def service(servers, bus, data_dir, layers, store_folder, tmp_path):
    region = bus.subjects.region
    own = servers.credentials(subjects.snapshotter_permissions(region, "w"))
    keys.write_key(tmp_path / "worker.key", WORKER_KEY)
    environ = {
        "SANDLOT_REGION": region,
        "SANDLOT_NATS_URL": servers.nats_url,
        "SANDLOT_NATS_CREDENTIALS_FILE": own,
        "SANDLOT_WORKER_ID": "w",
        "SANDLOT_WORKER_KEY_FILE": str(tmp_path / "worker.key"),
        "SANDLOT_DATA_DIR": str(data_dir),
        "SANDLOT_STORE_URL": str(store_folder),
        "SANDLOT_CRASH_POINTS_DIR": str(tmp_path),
    }
    store_folder.mkdir()
    store_folder.chmod(0o755)
    service = Service(bus, environ)
    await bus.client.subscribe(bus.subjects.transfer_reports("w"), cb=service.note)
    yield service
    service.process.terminate()
    code = service.process.wait(60)
    assert code == 0


async def test_it_carries_on_after_a_kill_at_each_step(service, layers, tmp_path):
    layers.make("one", layers.make_base(), memory=layers.churn(16 * MIB), disk=[])
    expected = layers.contents("one")
    steps = {"store": ["chunk", "before_manifest", "after_manifest"], "fetch": ["chunk", "done"]}
    for direction, points in steps.items():
        order = transfer(direction, "one")
        for point in points:
            (tmp_path / f"snapshotter.{direction}.{point}").touch()
            assert await service.ask(order) is None
            assert service.process.returncode == -signal.SIGKILL
            service.start()
        assert (await service.ask(order)).failure is None
        assert layers.contents("one") == expected
        assert (layers.layer_cache.folder("one") / "stored").exists()
        assert not list(layers.layer_cache.drafts.iterdir())
        layers.evict()


async def test_only_its_owner_can_read_a_folder_store(service, layers, store_folder):
    layers.make("one", disk=[layers.noise(0, MIB)])
    assert (await service.ask(transfer("store", "one"))).failure is None
    paths = [store_folder, store_folder / "tenants", *store_folder.glob("tenants/**/*")]
    assert any(path.is_file() for path in paths)
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


async def test_memory_is_bounded_with_a_large_layer_and_many_jobs(service, layers):
    noise = layers.random.randbytes(MIB + 1)
    names = [layers.make("large", disk=((n * MIB, noise) for n in range(400)))]
    names += [layers.make(f"small{number}", disk=[(0, noise * 4)]) for number in range(30)]
    for direction in ("store", "fetch"):
        reports = await asyncio.gather(*(service.ask(transfer(direction, name)) for name in names))
        assert [report.failure for report in reports] == [None] * len(names)
        layers.evict()
    print(f"peak: {service.peak_mib():.0f} MiB")
    assert service.peak_mib() < 200 * SCALE
