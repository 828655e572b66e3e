"""The host resources of one machine: its files, cgroup, network namespace and VMM process."""

import errno
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from sandlot_shared.protocol.layers import DRIVE_CHANGES_FILE
from sandlot_shared.runtime.files import reflink
from sandlot_worker.microvm.guest_image import GuestImage
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.cgroups import Limits, Priority
from sandlot_worker.microvm.host.filesystem import check_writeback
from sandlot_worker.microvm.host.network import Network
from sandlot_worker.microvm.host.processes import Process
from sandlot_worker.microvm.layers.lineage import Inheritance, Lineage
from sandlot_worker.microvm.records import MachineFiles, MachineRecord
from sandlot_worker.microvm.vmm.interface import SavedState, Vmm, VmResources
from sandlot_worker.microvm.volumes import drive_changes
from sandlot_worker.microvm.volumes.drive import VolumeSource

_MIB = 1024 * 1024
# Added to the guest's CPUs for the VMM's own threads, which serve the disk and the network.
_SPARE_CPUS = 0.5
_SPARE_TASKS = 128
_LOG_BYTES = 2000
# The OOM killer adds this many thousandths of all memory to a VMM's size. So it kills the largest
# VMM before a service or PostgreSQL, unless that uses half of the memory.
_OOM_SCORE_ADJ = 500


class MachineResources:
    """Remembers each resource as it is created, so `free` works at any point of a start."""

    def __init__(self, files: MachineFiles, record: MachineRecord) -> None:
        self.files = files
        self.record = record
        self.lineage = Lineage(files.parents)
        self.drives = files.drives(record.platform.devices)
        self.pid = 0
        self.process: Process | None = None
        self._network: Network | None = None
        self._log_fd: int | None = None
        self._disk_fd: int | None = None
        self._priority = Priority.NORMAL

    @property
    def network(self) -> Network:
        assert self._network is not None
        return self._network

    @property
    def for_vmm(self) -> VmResources:
        files, record = self.files, self.record
        return VmResources(
            size=record.size,
            devices=record.platform.devices,
            folder=files.folder,
            disk=files.disk,
            spare_drives={drive.name: drive.file for drive in self.drives},
            saved_memory=files.saved_memory,
            network=self.network,
            cgroup=record.cgroup,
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
        mounted: Sequence[VolumeSource] = (),
    ) -> Process:
        """Creates the files, the cgroup and the network, then spawns the VMM. Blocking.

        `mounted` are the volumes that the saved memory has on its first drives.
        """
        size = self.record.size
        self.files.create(self.record)
        self.lineage.begin(inheritance)
        reflink(disk, self.files.disk)
        self.grow_disk(size.disk_mib)
        self._disk_fd = os.open(self.files.disk, os.O_RDONLY)
        for drive in self.drives:
            drive.file.touch(mode=0o600)
        for drive, source in zip(self.drives, mounted, strict=False):
            drive.fill(source)
        if isinstance(origin, SavedState) and (origin.folder / DRIVE_CHANGES_FILE).exists():
            drive_changes.apply(origin.folder / DRIVE_CHANGES_FILE, self.drives)
        # A clone that writes to a hole in the shared memory is charged twice: for the page that
        # fills the hole, and for its private copy.
        guest_mib = size.memory_mib * (2 if isinstance(origin, SavedState) else 1)
        memory_bytes = (guest_mib + vmm.overhead_mib(size)) * _MIB
        self.record.cgroup.create(
            Limits(memory_bytes, size.cpus + _SPARE_CPUS, size.cpus + _SPARE_TASKS)
        )
        self.set_priority(priority)
        self._network = Network.create()
        spawned = vmm.spawn(self.for_vmm, origin)
        self.process, self.pid, self._log_fd = spawned.process, spawned.process.pid, spawned.log_fd
        self.files.save_process(self.pid)
        Path(f"/proc/{self.pid}/oom_score_adj").write_text(str(_OOM_SCORE_ADJ))
        return spawned.process

    def reattach(self) -> Process | None:
        """Opens the resources of a VM that an earlier worker started. None if its VMM is gone."""
        self.process = self.files.find_process()
        if self.process is None:
            return None
        self.pid = self.process.pid
        try:
            self._network = Network.of_process(self.pid)
            self._disk_fd = os.open(self.files.disk, os.O_RDONLY)
            for drive in self.drives:
                drive.watch()
        except (FileNotFoundError, ProcessLookupError):
            return None
        return self.process

    def check_writeback(self) -> None:
        """Raises if the host has dropped something that the VMM wrote to a drive."""
        if self._disk_fd is not None:
            check_writeback(self._disk_fd)
        for drive in self.drives:
            drive.check_writeback()

    def grow_disk(self, disk_mib: int) -> None:
        if self.files.disk.stat().st_size < disk_mib * _MIB:
            os.truncate(self.files.disk, disk_mib * _MIB)

    def record_disk_size(self, disk_mib: int) -> None:
        record = replace(self.record, size=replace(self.record.size, disk_mib=disk_mib))
        self.files.save_record(record)
        self.record = record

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
        """Kills the VMM, and frees everything but the files."""
        if self.process is not None:
            # Exiting takes CPU time, which a busy host would not give to a background process.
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
        for drive in self.drives:
            drive.close()
        for fd in (self._log_fd, self._disk_fd):
            if fd is not None:
                os.close(fd)
        self.process = self._network = self._log_fd = self._disk_fd = None
