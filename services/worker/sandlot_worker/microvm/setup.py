"""Prepares the host for VMs: the cgroups, the datastore, the guest image and the choice of VMM."""

import resource
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import structlog

from sandlot_shared.domain.errors import Failed
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import DESCRIPTION_FILE, DISK_FILE, Description
from sandlot_shared.runtime.files import publish_folder
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.guest_image import GuestImage, ensure_guest_image
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.cgroups import parent_cgroup
from sandlot_worker.microvm.host.datastore import mount_datastore
from sandlot_worker.microvm.host.files import copy_sparse
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.records import MachineFiles
from sandlot_worker.microvm.starter import Starter, starting
from sandlot_worker.microvm.vmm.interface import Vmm
from sandlot_worker.microvm.vmm.kvm import PROBE_TIMEOUT_S, KvmProbes
from sandlot_worker.microvm.vmm.selection import choose_vmm

log = structlog.get_logger()


async def set_up(
    settings: HostSettings, layout: Layout, progress: Callable[[str], None]
) -> tuple[Starter, str]:
    """Returns the `Starter`, and the reason why its VMM was chosen."""
    # Each VM takes about six descriptors, and the usual soft limit is 1024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    cgroups = parent_cgroup()
    image = await in_thread(prepare_datastore, settings, layout, progress)
    probes = KvmProbes(Path(settings.cache_dir))

    async def probe(vmm: Vmm) -> str | None:
        # A probe can fail just because the host is busy. Repeat it if there is no fallback.
        insists = settings.vmm == "firecracker" or settings.allow_emulation is False
        known = probes.failure(vmm)
        if known is None or (known and insists):
            progress(f"Checking whether KVM works for {vmm.name}")
            probes.record(vmm, await _probe_boot(Starter(layout, vmm, image, cgroups)))
        return probes.failure(vmm) or None

    choice = await choose_vmm(settings, probe, _vmm_in_use(layout))
    return Starter(layout, choice.vmm, image, cgroups), choice.reason


def _vmm_in_use(layout: Layout) -> str | None:
    """The VMM of any sandbox that is still running. Only that VMM's adapter can adopt it."""
    for files in MachineFiles.all_in(layout):
        if files.sandbox_id() and (record := files.record()) and record.cgroup.members():
            return record.platform.vmm
    return None


def prepare_datastore(
    settings: HostSettings, layout: Layout, progress: Callable[[str], None]
) -> GuestImage:
    """Builds the guest image if needed, mounts the datastore, and copies the image to it."""
    image = ensure_guest_image(settings, progress)
    mount_datastore(layout.datastore, layout.datastore_image, settings.volume_gib)
    own = (layout.images, layout.bases, layout.disks, layout.drafts, layout.parents)
    for folder in (*own, layout.layer_cache.root, layout.layer_cache.drafts):
        folder.mkdir(mode=0o700, exist_ok=True)
    return import_image(layout, image)


async def _probe_boot(starter: Starter) -> str:
    """Boots a guest on KVM. Returns why that failed, or an empty string."""
    machine = starter.new(Size(), "boot")
    try:
        async with starting(machine, PROBE_TIMEOUT_S):
            await starter.boot(machine)
    except Failed as failure:
        log.info("KVM does not work here", why=failure.message)
        return f"a trial boot on KVM failed ({failure.message.splitlines()[0]})"
    await machine.destroy()
    return ""


def import_image(layout: Layout, image: GuestImage) -> GuestImage:
    """Copies the guest image to the datastore, since a reflink cannot cross file systems.

    The copy's folder is also the image's public layer. Blocking.
    """
    folder = layout.images / image.digest
    parts = {"kernel": image.kernel, "initramfs": image.initramfs, DISK_FILE: image.rootfs}
    import_layer(folder, parts)
    return msgspec.structs.replace(
        image, kernel=folder / "kernel", initramfs=folder / "initramfs", rootfs=folder / DISK_FILE
    )


def import_layer(folder: Path, files: Mapping[str, Path]) -> None:
    """Makes a public layer of copies of `files`, unless it exists. Its id is the folder's name."""
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        for name, source in files.items():
            copy_sparse(source, draft / name)
        description = Description(id=folder.name, public=True)
        (draft / DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))
        publish_folder(draft, folder)
