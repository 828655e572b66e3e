"""The first disk of a build that starts from a built-in template."""

from pathlib import Path

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_worker.builds.defaults import Defaults
from sandlot_worker.builds.job import BuildJob, FirstDisk
from sandlot_worker.microvm.guest_image import science
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.files import copy_sparse


async def first_disk(job: BuildJob, name: str) -> FirstDisk:
    host = job.services.host
    if name == "base":
        return FirstDisk(job.cache_key(host.image.digest), None, Defaults())
    job.log.write_line("FROM base-science (built from Debian's archive at its first use)")
    rootfs = await science.ensure_in_subprocess()

    async def copy(disk: Path, size_mib: int) -> Defaults:
        if size_mib < science.DISK_MIB:
            raise Failed(Cause.BUILD_FAILED, f"it needs a disk_mib of {science.DISK_MIB} or more")
        host.space.require_space(rootfs.stat().st_blocks * 512)
        await in_thread(copy_sparse, rootfs, disk)
        return Defaults()

    return await job.cached_disk(rootfs.parent.name, copy)
