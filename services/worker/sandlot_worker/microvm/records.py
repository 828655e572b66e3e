"""One machine's files on disk.

The record is written before anything that it names is created, and is erased last. So the next
worker can find whatever a crash leaves behind.
"""

import os
import shutil
from contextlib import suppress
from typing import Self, TypeVar

import msgspec
from msgspec import Struct

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import Devices, Platform
from sandlot_shared.protocol.wire import Source
from sandlot_shared.runtime.files import sync_path
from sandlot_shared.runtime.processes import ProcessId
from sandlot_worker.microvm.host.cgroups import Cgroup
from sandlot_worker.microvm.host.files import write_atomically
from sandlot_worker.microvm.host.processes import Process, remove_with_members
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.vmm.interface import BOOT_DEVICES, spare_drive_names
from sandlot_worker.microvm.volumes.drive import Drive

T = TypeVar("T")


class MachineRecord(Struct, frozen=True, kw_only=True):
    size: Size
    source: Source
    # Recorded because a later worker, with a newer VMM, may adopt the machine and capture it.
    platform: Platform
    cgroup: Cgroup
    base_digest: str | None


class MachineFiles:
    def __init__(self, layout: Layout, machine_id: str) -> None:
        self.id = machine_id
        self.folder = layout.machines / machine_id
        self.disk = layout.disks / machine_id
        self.saved_memory = layout.disks / f"{machine_id}.memory"
        self.parents = layout.parents / machine_id

    @classmethod
    def all_in(cls, layout: Layout) -> list[Self]:
        return [cls(layout, folder.name) for folder in layout.machines.iterdir()]

    def drives(self, devices: Devices) -> list[Drive]:
        return [
            Drive(name, self.disk.with_suffix(f".{name}"), self.parents.with_suffix(f".{name}"))
            for name in spare_drive_names(devices)
        ]

    def create(self, record: MachineRecord) -> None:
        self.folder.mkdir()
        self.save_record(record)

    def save_record(self, record: MachineRecord) -> None:
        write_atomically(self.folder / "machine.json", msgspec.json.encode(record))

    def record(self) -> MachineRecord | None:
        return self._read("machine.json", MachineRecord)

    def save_process(self, pid: int) -> None:
        write_atomically(self.folder / "process.json", msgspec.json.encode(ProcessId.of(pid)))

    def process_id(self) -> ProcessId | None:
        return self._read("process.json", ProcessId)

    def find_process(self) -> Process | None:
        process_id = self.process_id()
        return Process.find(process_id) if process_id else None

    def claim(self, sandbox_id: str, instance: str) -> None:
        """Marks the machine as a sandbox's. Symlinks are used since one call creates them whole."""
        if instance:
            os.symlink(instance, f"{self.folder}/instance")
        os.symlink(sandbox_id, f"{self.folder}/sandbox")

    def sync_claim(self) -> None:
        """Makes the claim survive a power cut. Blocking."""
        sync_path(self.folder)
        sync_path(self.folder.parent)

    def sandbox_id(self) -> str | None:
        try:
            return str((self.folder / "sandbox").readlink())
        except FileNotFoundError:
            return None

    def instance(self) -> str:
        try:
            return str((self.folder / "instance").readlink())
        except FileNotFoundError:
            return ""

    def end_vmm(self) -> None:
        """Kills the VMM and removes its cgroup. Its namespaces go with it. Blocking."""
        if process := self.find_process():
            process.end()
        if record := self.record():
            remove_with_members(record.cgroup)

    def erase(self) -> None:
        """Deletes the files. The claim goes first, so adoption finishes the job. Blocking."""
        (self.folder / "sandbox").unlink(missing_ok=True)
        drives = self.drives(BOOT_DEVICES)
        for file in (self.disk, self.saved_memory, *(drive.file for drive in drives)):
            file.unlink(missing_ok=True)
        for folder in (*(drive.lineage.folder for drive in drives), self.parents, self.folder):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)

    def _read(self, name: str, kind: type[T]) -> T | None:
        """None if the file is missing or damaged.

        Only a power cut damages one, and that also ended the process and the cgroup that it
        describes.
        """
        try:
            return msgspec.json.decode((self.folder / name).read_bytes(), type=kind)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
