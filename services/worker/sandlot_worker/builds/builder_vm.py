"""The VM in which BuildKit runs. It boots the `docker` template's disk, and is thrown away.

Under emulation, a guest is slow to copy anything. So the VM's disk is a huge sparse file, and the
worker hands things over by reflinking them into it, behind the root file system. The guest reaches
each such *partition* through a loop device. The tenant's cache, the context and the images go in
that way, and the cache and the new layers come out.
"""

import asyncio
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

from msgspec.structs import replace

from sandlot_guest.protocol import MAX_ROOT_DISK_BYTES
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.recipes import builder_size
from sandlot_shared.runtime.files import reflink, share_range
from sandlot_worker.builds.cache import key_of
from sandlot_worker.builds.image_relay import MAX_IMAGES, python_command
from sandlot_worker.builds.job import BuildJob
from sandlot_worker.microvm.guest_image.contents import BOOT_SCRIPT
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.programs import run_program
from sandlot_worker.microvm.machine import Machine

# In memory, so that a secret reaches no disk.
FILES = "/dev/shm/build"
CONTEXT = "/mnt/context"
ENGINE = "curl --silent --show-error --fail-with-body --unix-socket /run/docker.sock"

_MIB = 1024 * 1024
_BLOCK_BYTES = 4096
_END_MARKER = bytes(1024)
_DISK_BYTES = (MAX_IMAGES + 8) * MAX_ROOT_DISK_BYTES
_DOCKER_ROOT = "/var/lib/docker"
_CHECK_EVERY_S = 1
_TIMEOUT_S = 600
_MAX_ARCHIVES = 256
# The cache is kept only after a clean unmount, so its file system needs no journal or barriers.
_MAKE_FILESYSTEM = ("mkfs.ext4", "-q", "-b4096", "-i8192", "-m0", "-O^has_journal")
_MOUNT = "mount -t ext4 -o noatime,nobarrier,noinit_itable"

# A frozen file system is as clean as an unmounted one, and dockerd need not be waited for.
_STOP = f"""
if grep -q ' {_DOCKER_ROOT}/overlay2/.*/diff ' /proc/mounts; then
    umount --lazy $(grep -o ' {_DOCKER_ROOT}/overlay2/[^ ]*/diff ' /proc/mounts)
fi
{ENGINE} -X POST -G --data-urlencode 'filters={{"dangling":["false"]}}' docker/images/prune
if [ "$(df -B1 --output=used {_DOCKER_ROOT} | tail -n1)" -gt "$1" ]; then
    {ENGINE} -X POST "docker/build/prune?all=1&keep-storage=$(($1 * 3 / 4))"
fi
sync -f {_DOCKER_ROOT}
# Firecracker's disk cannot discard.
fstrim {_DOCKER_ROOT} || :
fsfreeze --freeze {_DOCKER_ROOT}
"""


class Partition(NamedTuple):
    offset: int
    size_bytes: int
    device: str


class BuilderVm:
    """It is the job's machine from `start` until `stop`."""

    def __init__(self, job: BuildJob, machine: Machine, root_bytes: int, cache_key: str) -> None:
        self._job, self._machine, self._cache_key = job, machine, cache_key
        self._disk = machine.resources.files.disk
        self._disk_bytes = job.order.size.disk_mib * _MIB
        self._end = self._allowed_bytes = root_bytes
        self._cache: Partition
        self._work: Partition

    @classmethod
    async def start(cls, job: BuildJob) -> Self:
        """Returns once dockerd runs on a copy of the tenant's cache."""
        host, size = job.services.host, job.order.size
        root = await host.built_in_disk("docker", job.log.write_line)
        job.begin("starting BuildKit")
        await in_thread(reflink, root.path, disk := job.scratch / "builder")
        os.truncate(disk, _DISK_BYTES)
        vm_size = replace(builder_size(size), disk_mib=size.disk_mib)
        await job.use(machine := await host.start_for_build(vm_size, disk, run_boot_script=False))
        disk.unlink()
        key = key_of(job.cache_key(root.layer_id), "buildkit")
        vm = cls(job, machine, root.path.stat().st_size, key)
        guard = asyncio.create_task(vm._guard_disk())
        job.cleanup.callback(guard.cancel)
        await vm._start_dockerd()
        return vm

    async def attach(self, file: Path, *, writable: bool = False) -> Partition:
        status = file.stat()
        offset, size_bytes = _round_up(self._end, _MIB), _round_up(status.st_size, _BLOCK_BYTES)
        self._end = offset + size_bytes
        self._allowed_bytes += size_bytes if writable else status.st_blocks * 512 + _MIB
        await in_thread(self._copy_in, file, offset, size_bytes)
        # Direct I/O keeps the guest from caching each block twice.
        options = ["--direct-io=on", f"--offset={offset}", f"--sizelimit={size_bytes}"]
        options += ["--read-only"] * (not writable)
        device = await self._job.guest.output("losetup", "--find", "--show", *options, "/dev/vda")
        return Partition(offset, size_bytes, device.decode(errors="replace").strip())

    async def unpack_context(self, archive: Path | None) -> None:
        self._work = await self._attach_empty(self._disk_bytes)
        script = f'mkdir {CONTEXT}; {_MOUNT} "$1" {CONTEXT}; mkdir {CONTEXT}/files'
        await self._job.guest.shell(script, self._work.device)
        if archive:
            source = await self.attach(archive)
            await self._job.guest.output(
                *("tar", "--extract", "--no-same-owner", "--xattrs", "--xattrs-include=*"),
                *("--warning=none", "--blocking-factor=128", "--read-full-records"),
                *("-f", source.device, "-C", f"{CONTEXT}/files"),
            )

    async def export_layers(self, folders: Sequence[str]) -> list[Path]:
        """Gets overlayfs layers as tar archives. They take the place of the context."""
        guest, work = self._job.guest, self._work
        await guest.output("umount", CONTEXT)
        printed = await guest.output(*python_command("export.py"), work.device, *folders)
        ends = [int(each[:20]) for each in printed.split()[:_MAX_ARCHIVES] if each.isdigit()]
        archives: list[Path] = []
        for start, end in pairwise([0, *ends]):
            if not start < end <= work.size_bytes or end % _BLOCK_BYTES:
                raise Failed(Cause.BUILD_FAILED, "the builder's list of layers is damaged")
            archives.append(archive := self._job.scratch / f"layer-{len(archives)}.tar")
            await in_thread(self._copy_out, work.offset + start, end - start, archive)
        return archives

    async def stop(self, *, keep_cache: bool) -> None:
        """Concurrent builds each have a copy of the cache, and the last to end leaves its own."""
        if keep_cache:
            try:
                await self._keep_cache()
            except Failed as failure:
                self._job.log.write_line(f"The cache stays as it was: {failure.message}")
        await self._machine.destroy()
        self._job.machine = None

    async def _keep_cache(self) -> None:
        job = self._job
        await job.guest.shell(_STOP, str(self._disk_bytes), timeout_s=_TIMEOUT_S)
        await self._machine.pause()
        disk, draft = job.scratch / "cache", job.scratch / "kept"
        await in_thread(self._copy_out, self._cache.offset, self._cache.size_bytes, disk)
        await in_thread(job.services.cache.keep, job.order.tenant_id, self._cache_key, disk, draft)

    async def _start_dockerd(self) -> None:
        cache = self._job.services.cache
        with cache.pinned(self._cache_key):
            if kept := cache.disk(self._cache_key):
                self._cache = await self.attach(kept, writable=True)
            else:
                # What is kept takes at most half, and the other half is for this build.
                self._cache = await self._attach_empty(2 * self._disk_bytes)
        script = f'mkdir -p {_DOCKER_ROOT}; {_MOUNT} "$1" {_DOCKER_ROOT}; exec {BOOT_SCRIPT}'
        try:
            await self._job.guest.shell(script, self._cache.device, timeout_s=_TIMEOUT_S)
        except Failed:
            # A damaged cache would otherwise fail every later build too.
            cache.remove(self._cache_key)
            raise

    async def _attach_empty(self, size_bytes: int) -> Partition:
        file = self._job.scratch / "empty"
        await in_thread(run_program, *_MAKE_FILESYSTEM, str(file), f"{size_bytes // _MIB}M")
        try:
            return await self.attach(file, writable=True)
        finally:
            file.unlink()

    async def _guard_disk(self) -> None:
        """A step that broke out of its container could write between the partitions too."""
        while not self._machine.ended.done():
            if self._disk.stat().st_blocks * 512 > self._allowed_bytes:
                await self._machine.hold(Failure(Cause.BUILD_FAILED, "it wrote past its disk"))
            await asyncio.wait([self._machine.ended], timeout=_CHECK_EVERY_S)

    def _copy_in(self, file: Path, offset: int, size_bytes: int) -> None:
        # Only whole blocks can be shared, so the end of a copy is padded first.
        reflink(file, padded := self._job.scratch / "padded")
        try:
            os.truncate(padded, size_bytes)
            with padded.open("rb") as source, self._disk.open("r+b") as disk:
                share_range(source.fileno(), 0, size_bytes, disk.fileno(), offset)
        finally:
            padded.unlink()

    def _copy_out(self, offset: int, size_bytes: int, file: Path) -> None:
        with self._disk.open("rb") as disk, file.open("xb") as target:
            share_range(disk.fileno(), offset, size_bytes, target.fileno(), 0)
            target.truncate(size_bytes)


def has_end_marker(archive: Path) -> bool:
    with archive.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - len(_END_MARKER), 0))
        return file.read() == _END_MARKER


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
