"""Gives the host back."""

import os

from sandlot_shared.settings import HostSettings
from sandlot_worker.host.volume import unmount_volume
from sandlot_worker.machines.layout import Layout
from sandlot_worker.machines.records import MachineFiles


def release_host(settings: HostSettings) -> None:
    """End every VMM of the data folder and unmount its volume. Sandboxes' disks and records stay.

    Blocks, and may be repeated. Raises `HostError` while a worker is using the folder.
    """
    layout = Layout(settings)
    if not layout.root.exists():
        return
    lock = layout.lock()
    try:
        for files in MachineFiles.all_in(layout):
            files.end_vmm()
            # Without the volume the disk is out of reach, and the record must outlast it.
            if files.sandbox_id() is None and layout.disks.exists():
                files.erase()
        unmount_volume(layout.volume, layout.volume_image)
    finally:
        os.close(lock)
