"""What needs a host of its own: a new worker, a reboot and a full datastore."""

import os
import shutil

import pytest

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.sizes import Size
from sandlot_worker.microvm.host import datastore
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.release import release_host
from tests.microvm.layer_support import IDENTITY, Bench, count, start_counter
from tests.vm_fixtures import opened, output_of, temporary_host_settings

MIB = 1024 * 1024
VOLUME_GIB = 4


@pytest.fixture
def settings(monkeypatch):
    # Always an image, so that the datastore that is filled is never the machine's own disk.
    monkeypatch.setattr(datastore, "_can_reflink", lambda folder: False)
    with temporary_host_settings(volume_gib=VOLUME_GIB) as settings:
        yield settings


async def test_a_booted_machine_keeps_its_parent_through_adoption_and_reboot(settings):
    async with opened(settings) as host:
        bench, platform = Bench(host, settings), host.platform
        machine = await host.launch("sandbox", Size(memory_mib=256), "first")
        await start_counter(machine)
        identity = await output_of(machine.agent, IDENTITY)
        first = await bench.capture(machine)
        (image,) = host.public_layers()
        bench.check_changes(first, image, ["disk"])
        await host.rebase(machine, first)
        restored = await host.restore("sandbox", first, "second", memory=True, new_identity=False)
        assert await count(machine) == await count(restored) == 1
        for maker in ("worker", "snapshotter"):
            (bench.layer_cache.drafts / f"{maker}-left").mkdir()

    async with opened(settings) as host:
        bench = Bench(host, settings)
        machines = {machine.instance: machine for machine in await host.adopt()}
        assert machines.keys() == {"first", "second"}
        assert os.listdir(bench.layer_cache.drafts) == ["snapshotter-left"]
        for machine in machines.values():
            layer = await bench.capture(machine)
            assert bench.check_changes(layer, first)["memory"] < 16 * MIB
            child = await bench.child(layer)
            assert await count(child) == 2
            await child.destroy()
        await machines["second"].destroy()
        await output_of(machines["first"].agent, "sync")

    release_host(settings)
    async with opened(settings) as host:
        bench = Bench(host, settings)
        assert host.platform == platform
        (dead,) = await host.adopt()
        machine = await host.boot_disk_of(dead, "third")
        assert dead.resources.files.disk.exists()
        await dead.destroy()
        assert await output_of(machine.agent, "cat ~/counts") == "1"
        assert await output_of(machine.agent, IDENTITY) == identity
        bench.check_changes(await bench.capture(machine), first, ["disk"])


def fill(filler):
    """Until nothing fits. btrfs may refuse a large step while it reports room for it."""
    with filler.open("wb") as file:
        for step in (128 * MIB, 8 * MIB, MIB):
            with pytest.raises(OSError, match="No space"):
                for _ in range(VOLUME_GIB * 1024):
                    os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), step)


async def test_a_full_datastore_fails_the_capture_and_not_the_machine(settings, monkeypatch):
    async with opened(settings) as host:
        bench, layout = Bench(host, settings), Layout(settings)
        machine = await bench.launch(Size(memory_mib=256))

        async def check_refusal():
            await machine.pause()
            with pytest.raises(Failed) as failure:
                await bench.capture(machine)
            assert failure.value.cause == Cause.HOST_DISK_FULL
            assert host.layers() == os.listdir(bench.layer_cache.drafts) == []
            assert await output_of(machine.agent, "echo alive") == "alive"

        def full_under_the_image(path, real=shutil.disk_usage):
            return real(path)._replace(free=100 * MIB) if path == layout.root else real(path)

        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", full_under_the_image)
            await check_refusal()
        layer = await bench.capture(machine)
        assert host.layers() == [layer]
        await host.evict_layers([layer])

        fill(layout.datastore / "filler")
        await check_refusal()
