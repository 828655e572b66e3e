"""Ends all VMs and unmounts the volume, as `sandlot down` does."""

import os

from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.host.filesystem import is_read_only
from sandlot_worker.microvm.host.volume import unmount_volume
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.records import MachineFiles


def release_host(settings: HostSettings) -> None:
    """Ends every VMM of the data folder and unmounts its volume. Sandboxes' files stay.

    Blocking, and safe to repeat. Raises `HostError` while a worker is using the folder.
    """
    layout = Layout(settings)
    if not layout.root.exists():
        return
    lock = layout.lock()
    try:
        for files in MachineFiles.all_in(layout):
            files.end_vmm()
            # If the volume is not mounted, the disk cannot be erased. Keep the record, so that the
            # disk is found later.
            if files.sandbox_id() is None and layout.disks.exists():
                files.erase()
        unmount_volume(layout.volume, layout.volume_image)
    finally:
        os.close(lock)


def unmount_if_read_only(layout: Layout) -> None:
    """After a failed metadata write, btrfs is read-only until it is mounted again. Blocking."""
    is_our_mount = layout.volume_image.exists() and os.path.ismount(layout.volume)
    if is_our_mount and is_read_only(layout.volume):
        for files in MachineFiles.all_in(layout):
            files.end_vmm()
        unmount_volume(layout.volume, layout.volume_image)
