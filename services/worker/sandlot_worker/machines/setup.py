"""Makes the host ready to start machines."""

import resource
from collections.abc import Callable
from pathlib import Path

import structlog

from sandlot_shared.errors import Failed
from sandlot_shared.settings import HostSettings
from sandlot_shared.sizes import Size
from sandlot_worker.guest_image import GuestImage, ensure_guest_image
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.host.cgroups import parent_cgroup
from sandlot_worker.host.volume import mount_volume
from sandlot_worker.machines.choice import choose_vmm
from sandlot_worker.machines.images import import_image
from sandlot_worker.machines.layout import Layout
from sandlot_worker.machines.records import MachineFiles
from sandlot_worker.machines.starter import Starter, starting
from sandlot_worker.vmm.interface import Vmm
from sandlot_worker.vmm.kvm import PROBE_TIMEOUT_S, KvmTrials

log = structlog.get_logger()


async def set_up(
    settings: HostSettings, layout: Layout, progress: Callable[[str], None]
) -> tuple[Starter, str]:
    """Also returns why its VMM was chosen."""
    # Each VM takes about six descriptors, and the usual soft limit is 1024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    cgroups = parent_cgroup()
    image = await in_thread(fill_volume, settings, layout, progress)
    trials = KvmTrials(Path(settings.cache_dir))

    async def trial(vmm: Vmm) -> str | None:
        # A busy host can fail a trial, so whoever insists on Firecracker gets another.
        known = trials.failure(vmm)
        if known is None or (known and settings.vmm == "firecracker"):
            progress(f"Checking whether KVM works for {vmm.name}")
            trials.record(vmm, await _trial_boot(Starter(layout, vmm, image, cgroups)))
        return trials.failure(vmm) or None

    choice = await choose_vmm(settings, trial, _vmm_in_use(layout))
    return Starter(layout, choice.vmm, image, cgroups), choice.reason


def _vmm_in_use(layout: Layout) -> str | None:
    """Only its own adapter can adopt a VM."""
    for files in MachineFiles.all_in(layout):
        if files.sandbox_id() and (record := files.record()) and record.cgroup.members():
            return record.platform.vmm
    return None


def fill_volume(
    settings: HostSettings, layout: Layout, progress: Callable[[str], None]
) -> GuestImage:
    image = ensure_guest_image(settings, progress)
    mount_volume(layout.volume, layout.volume_image, settings.volume_gib)
    own = (layout.images, layout.bases, layout.disks, layout.drafts, layout.parents)
    for folder in (*own, layout.shelf.root, layout.shelf.drafts):
        folder.mkdir(mode=0o700, exist_ok=True)
    return import_image(layout, image)


async def _trial_boot(starter: Starter) -> str:
    """Returns why it failed, or nothing."""
    machine = starter.new(Size(), "boot")
    try:
        async with starting(machine, PROBE_TIMEOUT_S):
            await starter.boot(machine)
    except Failed as failure:
        log.info("KVM does not work here", why=failure.message)
        return f"a trial boot on KVM failed ({failure.message.splitlines()[0]})"
    await machine.destroy()
    return ""
