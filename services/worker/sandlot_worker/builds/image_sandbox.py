"""Starts a sandbox from an image. The first boot of each is saved, and later creates restore it.

The boot is saved before the VM has a sandbox's name, variables or network policy, and before the
entrypoint runs. So it holds nothing of the sandbox that caused it.
"""

import structlog

from sandlot_shared.domain.errors import Failed
from sandlot_shared.domain.images import ImageName
from sandlot_shared.protocol.layers import DISK_FILE
from sandlot_shared.runtime.files import reflink
from sandlot_worker.builds import from_image
from sandlot_worker.builds.cache import key_of
from sandlot_worker.builds.finish import finish
from sandlot_worker.builds.job import BuildJob
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.vmm.interface import VmmError

log = structlog.get_logger()


async def start(job: BuildJob, image: str) -> None:
    """Leaves the sandbox's VM running as `job.machine`."""
    host, cache, size = job.services.host, job.services.cache, job.order.size
    name = await from_image.resolve(job, image)
    assert name.digest is not None
    key = key_of(job.cache_key(name.digest), size, host.boot_conditions)
    job.cleanup.enter_context(cache.pinned(key))
    # In a burst of first creates, one boots and the others wait to restore it.
    async with cache.lock(key):
        if (saved := cache.boot(key)) is None:
            await _save(job, machine := await _boot(job, name), key)
    if saved:
        job.log.write_line(f"{name.digest} (cached)")
        try:
            machine = await host.restore_boot(saved, size)
        except Failed as failure:
            log.warning("an image's saved boot did not restore", why=failure.message)
            machine = await _boot(job, name)
            async with cache.lock(key):
                cache.remove(key)
                await _save(job, machine, key)
    await job.use(machine)


async def _boot(job: BuildJob, name: ImageName) -> Machine:
    disk = await from_image.disk_of(job, name)
    assert disk.path is not None
    machine = job.machine = await job.services.host.start_for_build(job.order.size, disk.path)
    await machine.agent.prepare("sandlot")
    await finish(job, disk.defaults)
    return machine


async def _save(job: BuildJob, machine: Machine, key: str) -> None:
    """The create goes on if this fails, as it does where the disk is short of room."""
    draft = job.scratch / "boot"
    try:
        job.services.host.space.require_space(machine.max_capture_bytes())
        draft.mkdir()
        await machine.set_paused(True)
        await machine.save(draft, None)
        await in_thread(reflink, machine.resources.files.disk, draft / DISK_FILE)
        # The reflink has flushed the disk's pages. If the host dropped any, this ends the VM.
        machine.check_writes()
        if machine.has_vm:
            await in_thread(job.services.cache.keep_boot, job.order.tenant_id, key, draft)
    except (Failed, OSError, VmmError) as error:
        log.warning("an image's boot was not saved", why=str(error))
    if machine.paused:
        await machine.set_paused(False)
