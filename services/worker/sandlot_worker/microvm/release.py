"""Ends all VMs and unmounts the datastore, as `sandlot down` does."""

import os

from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.host.datastore import unmount_datastore
from sandlot_worker.microvm.host.filesystem import is_read_only
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.records import MachineFiles


def release_host(settings: HostSettings) -> None:
    """Ends every VMM of the data folder and unmounts its datastore. Sandboxes' files stay.

    Blocking, and safe to repeat. Raises `HostError` while a worker is using the folder.
    """
    layout = Layout(settings)
    if not layout.root.exists():
        return
    lock = layout.lock()
    try:
        for files in MachineFiles.all_in(layout):
            files.end_vmm()
            # With no datastore mounted, the disk cannot be erased. Keep the record, so that the
            # disk is found later.
            if files.sandbox_id() is None and layout.disks.exists():
                files.erase()
        unmount_datastore(layout.datastore, layout.datastore_image)
    finally:
        os.close(lock)


def unmount_if_read_only(layout: Layout) -> None:
    """After a failed metadata write, btrfs is read-only until it is mounted again. Blocking."""
    is_our_mount = layout.datastore_image.exists() and os.path.ismount(layout.datastore)
    if is_our_mount and is_read_only(layout.datastore):
        for files in MachineFiles.all_in(layout):
            files.end_vmm()
        unmount_datastore(layout.datastore, layout.datastore_image)
