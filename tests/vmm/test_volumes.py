"""Volumes in a VM's spare drives, and a disk that grows."""

import os
import uuid

import pytest
from msgspec.structs import replace

from sandlot_guest import protocol
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import calls
from sandlot_shared.protocol.layers import Devices
from sandlot_shared.protocol.messages import VolumeOrder
from sandlot_shared.protocol.wire import MAX_MOUNTS
from sandlot_worker.microvm.starter import starting
from sandlot_worker.microvm.volumes.mounting import VolumeMissing, flush_volumes, mount_volumes
from tests.microvm.layer_support import Bench
from tests.vm_fixtures import new_sandbox_id, output_of, run_in
from tests.vmm.test_disk_errors import bytes_only_in_memory

MIB = 2**20
DROP_CACHES = "echo 3 > /proc/sys/vm/drop_caches"


def volume(path="/data", size_mib=256, **more):
    return VolumeOrder(volume_id="v", path=path, size_mib=size_mib, **more)


def to_capture(order):
    return replace(order, capture=uuid.uuid4().hex)


def as_stored(order):
    return replace(order, layer_id=order.capture, capture=None)


class VolumeBench(Bench):
    async def mount(self, machine, *volumes):
        await mount_volumes(machine, self.host.volume_sources(volumes))
        return machine

    async def with_volumes(self, *volumes):
        return await self.mount(await self.launch(), *volumes)

    async def commit(self, machine, order, flush=True):
        """Gives the order of the new version, or None if nothing has changed."""
        if flush:
            await flush_volumes(machine, [order])
        capture = self.host.volume_capture(machine, [order := to_capture(order)])
        await capture.commit()
        if not capture.made:
            return None
        await self.host.rebase(machine, order.capture, 0)
        return as_stored(order)

    async def snapshot(self, machine, volumes):
        layer, capture = uuid.uuid4().hex, self.host.volume_capture(machine, volumes)
        await self.host.capture(machine, layer, then_resume=True, volumes=capture)
        return layer, [
            as_stored(each) if each.capture in capture.made else each for each in volumes
        ]

    async def restore(self, layer, volumes=(), mounted=0, memory=True):
        sources = self.host.volume_sources(volumes)
        options = {"memory": memory, "new_identity": True, "volumes": sources, "mounted": mounted}
        machine = self.keep(await self.host.restore(new_sandbox_id(), layer, "", **options))
        return await self.mount(machine, *volumes)


@pytest.fixture
async def bench(host, host_settings):
    yield (bench := VolumeBench(host, host_settings))
    await bench.clear()


async def as_root(machine, shell):
    return await output_of(machine.agent, shell, user="root")


async def test_a_version_has_what_was_written_and_no_reader_changes_it(bench):
    writer = await bench.with_volumes(empty := volume())
    assert await output_of(writer.agent, "ls -A /data; head -c 8M /dev/urandom > /data/a") == ""
    first = await bench.commit(writer, empty)
    assert await bench.commit(writer, first) is None

    scratch = "head -c 6M /dev/urandom > /data/scratch; sync /data/scratch; rm /data/scratch"
    await output_of(writer.agent, f"head -c 4M /dev/urandom > /data/b; {scratch}")
    digests = await output_of(writer.agent, "md5sum /data/*")
    second = await bench.commit(writer, first)
    assert (
        4 * MIB <= bench.check_changes(second.layer_id, first.layer_id, ["disk"])["disk"] < 5 * MIB
    )

    reading = replace(second, read_only=True)
    vandal = await bench.with_volumes(reading)
    assert "Read-only" in (await run_in(vandal.agent, "touch /data/c", user="root")).output
    await as_root(vandal, "mount -o remount,rw /data && rm /data/a && echo x > /data/b && sync")
    reader = await bench.with_volumes(reading, replace(first, path="/old", read_only=True))
    assert await output_of(reader.agent, "md5sum /data/*; ls /old") == f"{digests}\na"

    await bench.mount(reader, reading, reading, volume("/new", 1024**2, read_only=True))
    assert reader.resources.drives[2].size_bytes == 16 * MIB

    with pytest.raises(VolumeMissing, match="elsewhere"):
        bench.host.volume_sources([volume(layer_id="elsewhere")])


async def test_each_templates_default_user_owns_the_files_of_a_volume(bench):
    order, seen = volume("/home/user/.cache/pip", size_mib=16), ""
    for user in ("user", "root", "4321:99"):
        machine = await bench.launch()
        defaults = protocol.pack_defaults([user.encode(), b"/", b""])
        write = f"mkdir -p /etc/sandlot; cat > {protocol.DEFAULTS_FILE.decode()}"
        await output_of(machine.agent, write, user="root", stdin=defaults)
        await as_root(machine, "chmod 755 /home/user")
        await bench.mount(machine, order)
        seen += f"{user}\n"
        script = f"""
            cd {order.path}; echo {user} >> log; cat log
            [ "$(stat -c %u:%g . log | uniq)" = $(id -u):$(id -g) ] && stat -c %U ..
        """
        assert await output_of(machine.agent, script) == f"{seen}user"
        # Each is a copy that is larger than the last.
        size_mib = int(
            await output_of(machine.agent, f"df -m --output=size {order.path} | tail -1")
        )
        assert order.size_mib * 0.6 < size_mib <= order.size_mib
        assert int(await output_of(machine.agent, f"stat -fc %c {order.path}")) >= size_mib * 64
        order = replace(await bench.commit(machine, order), size_mib=order.size_mib * 16)


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("/etc/passwd", "/etc/passwd is not a folder"),
        ("/tmp/to-usr", "/tmp/to-usr leads to /usr, which belongs to the system"),
        ("/tmp/to-data/in", "leads to /data/in, which overlaps the volume at /data"),
    ],
)
async def test_a_path_that_turns_out_wrong_in_the_guest_fails_the_start(bench, path, why):
    machine = await bench.launch()
    await output_of(machine.agent, "ln -s /usr /tmp/to-usr; ln -s /data /tmp/to-data")
    with pytest.raises(Failed, match=why) as failure:
        await bench.mount(machine, volume(), volume(path))
    assert failure.value.cause == Cause.MOUNT_FAILED
    assert not list(machine.resources.files.disk.parent.glob(f"{machine.resources.files.id}*"))


async def test_memory_and_volumes_are_saved_at_one_moment(bench):
    # This version has its files only in its journal, which a reader's mount replays.
    busy = await bench.with_volumes(volume())
    await output_of(busy.agent, "mkdir /data/d; echo journaled > /data/d/f; sync /data/d/f")
    reading = replace(await bench.commit(busy, volume(), flush=False), read_only=True)

    machine = await bench.with_volumes(volume("/work"), reading)
    await output_of(machine.agent, "echo synced > /work/a; sync /work/a; echo cached > /work/b")
    layer, volumes = await bench.snapshot(machine, [to_capture(volume("/work")), reading])
    await output_of(machine.agent, "rm /work/a; sync")

    more = [volume(f"/more{number}", size_mib=16) for number in range(MAX_MOUNTS - 2)]
    for name in ("first", "second"):
        child = await bench.restore(layer, volumes + more, mounted=2)
        await output_of(child.agent, f"touch /work/{name} {more[-1].path}/new; sync")
        found = await as_root(child, f"{DROP_CACHES}; cat /work/[ab] /data/d/f; ls /work")
        assert found.split() == ["synced", "cached", "journaled", "a", "b", name]
    again = await bench.commit(child, volumes[0])
    assert bench.check_changes(again.layer_id, volumes[0].layer_id, ["disk"])["disk"] < MIB


async def test_an_acknowledged_upload_outlives_the_vmm_on_its_drive(bench):
    machine, content = await bench.with_volumes(order := volume()), os.urandom(4 * MIB)

    async def pieces():
        yield content

    async for _ in machine.agent.call(calls.WriteFile(b"/data/up/load", None), pieces()):
        pass
    assert bytes_only_in_memory(machine.resources.drives[0].file) < MIB
    machine.resources.process.kill()
    await machine.ended

    left = await bench.commit(machine, order, flush=False)
    sources = bench.host.volume_sources([order], machine)
    booted = await bench.host.boot_disk_of(machine, "again", Size(1, 768, 5000), sources)
    for each in (bench.keep(booted), await bench.with_volumes(left)):
        answers = [answer async for answer in each.agent.call(calls.ReadFile(b"/data/up/load"))]
        assert b"".join(one.data for one in answers if isinstance(one, calls.Chunk)) == content


async def test_the_disk_grows_under_a_running_guest_and_stays_grown(bench):
    machine = await bench.launch()
    await machine.grow_disk(6000)
    await output_of(machine.agent, "fallocate -l 5000M ~/large")
    assert machine.size.disk_mib == machine.resources.files.record().size.disk_mib == 6000
    # The last blocks are beyond the limit on files that the VMM could have started with.
    last = "dd if=/dev/vda of=/dev/vda bs=4k count=1 skip=1535999 seek=1535999 conv=fsync"
    await as_root(machine, last)

    woken = await bench.wake(machine, await bench.capture(machine))
    await woken.grow_disk(7000)
    assert 6600 < int(await output_of(woken.agent, "df -m --output=size / | tail -1")) <= 7000
    assert "noinit_itable" in await output_of(woken.agent, "cat /proc/fs/ext4/vda/options")


async def test_a_vm_that_was_saved_without_spare_drives_wakes_and_says_how_to_get_them(
    bench, starter
):
    old = bench.keep(starter.new(Size(), "boot", devices=Devices()))
    async with starting(old, 120):
        await starter.boot(old)
    await output_of(old.agent, "echo kept > /dev/shm/note")
    woken = await bench.restore(layer := await bench.capture(old))
    assert await output_of(woken.agent, "cat /dev/shm/note; ls /sys/block") == "kept\nvda"
    assert bench.layer_cache.describe(await bench.capture(woken)).platform.devices == Devices()

    with pytest.raises(Failed, match="build the template again") as failure:
        await bench.restore(layer, [volume()])
    assert failure.value.cause == Cause.MOUNT_FAILED
