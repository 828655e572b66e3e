"""A guest's flush reaches the host's disk, and no guest hears of a write that the host failed."""

import asyncio
import fcntl
import shutil

import pytest

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import MEMORY_FILE
from sandlot_shared.runtime.files import reflink
from sandlot_worker.microvm import resources
from sandlot_worker.microvm.host import extents
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.cgroups import Priority
from sandlot_worker.microvm.host.files import copy_sparse, load_sealed
from sandlot_worker.microvm.host.programs import run_program
from sandlot_worker.microvm.layers.lineage import Ancestry, Inheritance
from sandlot_worker.microvm.vmm.interface import DiskFailed, SavedState
from tests.vm_fixtures import eventually, output_of

MIB = 2**20
NOT_ON_DISK_YET = 0x4
# The console works without the disk and, in Firecracker, without the thread that serves it.
WRITE = """
head -c 4M /dev/urandom > /dev/shm/data
(read _ < /dev/shm/go; dd if=/dev/shm/data of=/root/data bs=1M conv=fsync
 echo "went on with $?" | tee /dev/console > /dev/shm/done) > /dev/null 2>&1 &
"""
READ_BACK = """
until [ -s /dev/shm/done ]; do sleep 0.2; done; cat /dev/shm/done
dd if=/root/data bs=1M iflag=direct status=none | cmp - /dev/shm/data
"""


class OnSmallDisk:
    """A VM without a machine to watch it, whose disk is on a file system that can be resized."""

    def __init__(self, starter, folder):
        self.starter, self.folder = starter, folder
        self.machine = starter.new(Size(), "base_snapshot")
        self.machine.resources.files.disk = folder / "disk"

    async def start(self, state):
        vmm, own = self.starter.vmm, self.machine.resources
        origin = (state, state.folder / "disk", Inheritance(Ancestry(), []))
        process = await in_thread(own.make, vmm, *origin, priority=Priority.NORMAL)
        self.vm = await vmm.start(own.for_vmm, process, state)
        await self.vm.resume()
        await self.machine.agent.drop_stale_connections()

    async def attach(self):
        self.vm = await self.starter.vmm.attach(
            self.machine.resources.for_vmm, self.machine.resources.process
        )

    async def write_more_than_fits(self):
        await self.run(f"mkfifo /dev/shm/go; sync\n{WRITE}")
        self.leave_free(MIB)
        await self.run("(sleep 1; echo > /dev/shm/go) > /dev/null 2>&1 &")
        await eventually(lambda: not shutil.disk_usage(self.folder).free)

    async def run(self, shell):
        return await output_of(self.machine.agent, shell, user="root")

    def leave_free(self, free_bytes):
        size_bytes = shutil.disk_usage(self.folder).used + free_bytes
        run_program("mount", "-o", f"remount,size={size_bytes}", self.folder)


@pytest.fixture
async def small(starter, saved_state, tmp_path, monkeypatch):
    run_program("mount", "-t", "tmpfs", "-o", "size=2g", "tmpfs", tmp_path)
    small = OnSmallDisk(starter, tmp_path)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(resources, "reflink", copy_sparse)
            await small.start(saved_state)
        yield small
        small.vm.close()
    finally:
        await small.machine.destroy()
        run_program("umount", "--lazy", tmp_path)


@pytest.mark.parametrize("is_watched", [True, False], ids=["watched", "between workers"])
async def test_a_guest_never_hears_of_a_failed_write(small, restore, saved, is_watched):
    if not is_watched:
        small.vm.close()
    await small.write_more_than_fits()
    # Time for the guest to go on, if it can.
    await asyncio.sleep(3)
    if not is_watched:
        await small.attach()
    console = await small.vm.console_tail()
    assert "went on" not in console and "I/O error" not in console

    async with asyncio.timeout(120):
        if small.starter.vmm.name == "firecracker":
            for wait in (small.vm.wait_for_guest_stop, small.vm.wait_for_disk_error):
                with pytest.raises(DiskFailed) as failure:
                    await wait()
                assert failure.value.error.out_of_space
        elif is_watched:
            await check_that_a_resume_repeats_it(small)
        else:
            await check_that_a_save_takes_it_along(small, restore, saved)


async def check_that_a_resume_repeats_it(small):
    for free_bytes in (0, 64 * MIB):
        assert (await small.vm.wait_for_disk_error()).out_of_space and small.vm.paused
        small.leave_free(free_bytes)
        await small.vm.resume()
    assert await small.run(READ_BACK) == "went on with 0"
    assert small.vm.disk_error is None


async def check_that_a_save_takes_it_along(small, restore, saved):
    assert (await small.vm.wait_for_disk_error()).out_of_space
    folder = saved.with_name(small.machine.resources.files.id)
    folder.mkdir()
    reflink(saved / MEMORY_FILE, folder / MEMORY_FILE)
    await small.vm.save(folder, saved / MEMORY_FILE)
    copy_sparse(small.machine.resources.files.disk, folder / "disk")
    with open(load_sealed(folder / MEMORY_FILE, "memory")) as memory:
        woken = await restore(SavedState(folder, memory.fileno()), disk=folder / "disk")
    assert await output_of(woken.agent, READ_BACK, user="root") == "went on with 0"


async def test_a_restored_guest_flushes_to_the_hosts_disk(restore):
    machine = await restore()
    assert await output_of(machine.agent, "cat /sys/block/vda/queue/write_cache") == "write back"
    await output_of(machine.agent, "yes | dd of=~/data bs=1M count=8 iflag=fullblock conv=fsync")
    # The guest may have written a little since.
    assert bytes_only_in_memory(machine.resources.files.disk) < MIB


def bytes_only_in_memory(path):
    head, extent, most = extents._HEAD, extents._EXTENT, 16384
    buffer = bytearray(head.pack(0, 2**63 - 1, 0, 0, most) + bytes(most * extent.size))
    with path.open("rb") as file:
        fcntl.ioctl(file, extents._FIEMAP, buffer)
    count = head.unpack_from(buffer)[3]
    assert 0 < count < most
    found = extent.iter_unpack(buffer[head.size :][: count * extent.size])
    return sum(length for _, _, length, flags in found if flags & NOT_ON_DISK_YET)
