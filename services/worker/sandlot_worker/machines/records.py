"""What is on disk about one machine. The record is written before anything that it names is
made, and erased last, so whatever a crash leaves can be found."""

import os
import shutil
from contextlib import suppress
from typing import Self, TypeVar

import msgspec
from msgspec import Struct

from sandlot_shared.layers import Platform
from sandlot_shared.processes import ProcessId
from sandlot_shared.sizes import Size
from sandlot_shared.wire import Source
from sandlot_worker.host.cgroups import Cgroup
from sandlot_worker.host.files import write_atomically
from sandlot_worker.host.processes import Process, remove_with_members
from sandlot_worker.machines.layout import Layout

T = TypeVar("T")


class Record(Struct, frozen=True, kw_only=True):
    size: Size
    source: Source
    # A later worker, with a newer VMM, may adopt the machine and capture it.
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

    def create(self, record: Record) -> None:
        self.folder.mkdir()
        write_atomically(self.folder / "machine.json", msgspec.json.encode(record))

    def record(self) -> Record | None:
        return self._read("machine.json", Record)

    def note_process(self, pid: int) -> None:
        write_atomically(self.folder / "process.json", msgspec.json.encode(ProcessId.of(pid)))

    def process_id(self) -> ProcessId | None:
        return self._read("process.json", ProcessId)

    def find_process(self) -> Process | None:
        process_id = self.process_id()
        return Process.find(process_id) if process_id else None

    def claim(self, sandbox_id: str, instance: str) -> None:
        """From here on the machine is a sandbox. A link takes one atomic system call."""
        if instance:
            os.symlink(instance, f"{self.folder}/instance")
        os.symlink(sandbox_id, f"{self.folder}/sandbox")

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
        """Blocks. Removes the process and its cgroup, and with them its namespaces."""
        if process := self.find_process():
            process.end()
        if record := self.record():
            remove_with_members(record.cgroup)

    def erase(self) -> None:
        """Blocks. The claim goes first: a machine that is half erased is a leftover."""
        (self.folder / "sandbox").unlink(missing_ok=True)
        self.disk.unlink(missing_ok=True)
        self.saved_memory.unlink(missing_ok=True)
        for folder in (self.parents, self.folder):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)

    def _read(self, name: str, kind: type[T]) -> T | None:
        """A power cut may leave a file empty. It also ended all that the file spoke of."""
        try:
            return msgspec.json.decode((self.folder / name).read_bytes(), type=kind)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
