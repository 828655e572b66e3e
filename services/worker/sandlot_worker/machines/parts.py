"""What one machine holds of the host. Each part is noted as it is made, so `free` works at any
point of a start."""

import errno
import os
import socket
from contextlib import suppress
from pathlib import Path

from sandlot_shared.files import reflink
from sandlot_worker.guest_image import GuestImage
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.host.cgroups import Limits, Priority
from sandlot_worker.host.network import Network
from sandlot_worker.host.processes import Process
from sandlot_worker.machines.lineage import Inheritance, Lineage
from sandlot_worker.machines.records import MachineFiles, Record
from sandlot_worker.vmm.interface import Cell, SavedState, Vmm

_MIB = 1024 * 1024
# For the VMM's own threads, which serve the disk and the network.
_SPARE_CPUS = 0.5
_SPARE_TASKS = 128
_LOG_BYTES = 2000


class Parts:
    def __init__(self, files: MachineFiles, record: Record) -> None:
        self.files = files
        self.record = record
        self.lineage = Lineage(files.parents)
        self.pid = 0
        self.process: Process | None = None
        self._network: Network | None = None
        self._log_fd: int | None = None
        self._priority = Priority.NORMAL

    @property
    def cell(self) -> Cell:
        assert self._network is not None
        files, record = self.files, self.record
        return Cell(
            record.size, files.folder, files.disk, files.saved_memory, self._network, record.cgroup
        )

    def new_socket(self) -> socket.socket:
        if self._network is None:
            raise OSError(errno.ENETDOWN, "the VM has ended")
        return self._network.new_socket()

    def make(
        self,
        vmm: Vmm,
        origin: GuestImage | SavedState,
        disk: Path,
        inheritance: Inheritance,
        *,
        priority: Priority,
    ) -> Process:
        """Blocks. Ends with the VMM's process started."""
        size = self.record.size
        self.files.create(self.record)
        self.lineage.begin(inheritance)
        reflink(disk, self.files.disk)
        if self.files.disk.stat().st_size < size.disk_mib * _MIB:
            os.truncate(self.files.disk, size.disk_mib * _MIB)
        # A clone that writes to a hole in the shared memory is charged twice: for the page that
        # fills the hole, and for its private copy.
        guest_mib = size.memory_mib * (2 if isinstance(origin, SavedState) else 1)
        memory_bytes = (guest_mib + vmm.overhead_mib(size)) * _MIB
        self.record.cgroup.create(
            Limits(memory_bytes, size.cpus + _SPARE_CPUS, size.cpus + _SPARE_TASKS)
        )
        self.set_priority(priority)
        self._network = Network.create()
        spawned = vmm.spawn(self.cell, origin)
        self.process, self.pid, self._log_fd = spawned.process, spawned.process.pid, spawned.log_fd
        self.files.note_process(self.pid)
        return spawned.process

    def find_again(self) -> Process | None:
        """Take hold of what an earlier worker made. None if its VMM is gone."""
        self.process = self.files.find_process()
        if self.process is None:
            return None
        self.pid = self.process.pid
        try:
            self._network = Network.of_process(self.pid)
        except (FileNotFoundError, ProcessLookupError):
            return None
        return self.process

    def set_priority(self, priority: Priority) -> None:
        if priority != self._priority:
            self.record.cgroup.set_priority(priority)
            self._priority = priority

    def vmm_log(self) -> str:
        if self._log_fd is None:
            return ""
        written = os.pread(self._log_fd, _LOG_BYTES, 0)
        return written.replace(b"\0", b"").decode(errors="replace").strip()

    async def free(self) -> None:
        """All but the files."""
        if self.process is not None:
            # Dying takes CPU time too, which a busy host would not give it.
            with suppress(FileNotFoundError):
                self.set_priority(Priority.NORMAL)
            self.process.kill()
            await in_thread(self.process.end)
        self.close()
        await in_thread(self.files.end_vmm)

    def close(self) -> None:
        if self.process is not None:
            self.process.close()
        if self._network is not None:
            self._network.close()
        if self._log_fd is not None:
            os.close(self._log_fd)
        self.process = self._network = self._log_fd = None
