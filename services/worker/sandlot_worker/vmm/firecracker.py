"""The Firecracker adapter: how its process is started, under its makers' jailer."""

import os
from pathlib import Path

from sandlot_shared.files import reflink
from sandlot_shared.layers import DEVICE_STATE_FILE, MEMORY_FILE
from sandlot_shared.sizes import Size
from sandlot_worker.architectures import Architecture
from sandlot_worker.guest_image import GuestImage, kernel_arguments
from sandlot_worker.host.processes import Process
from sandlot_worker.vmm import firecracker_requests as requests
from sandlot_worker.vmm.firecracker_api import SOCKET_IN_JAIL
from sandlot_worker.vmm.firecracker_binaries import FirecrackerBinaries
from sandlot_worker.vmm.firecracker_vm import CONSOLE_FILE, SAVED_STATE_FILE, FirecrackerVm
from sandlot_worker.vmm.interface import (
    Accelerator,
    Cell,
    Rates,
    SavedState,
    Spawned,
    Vm,
    fingerprint,
)
from sandlot_worker.vmm.jail import Jail, boot_files, spawn_jailed
from sandlot_worker.vmm.kvm import host_cpu

_MIB = 1024**2
# Its heap, the jail's copy of its program, and the page cache of a save on its way to disk.
_OWN_MEMORY_MIB = 128
_JAIL_ID = "vm"


class Firecracker:
    name = "firecracker"
    accelerator: Accelerator = "kvm"
    most_cpus = 32

    def __init__(
        self, architecture: Architecture, binaries: FirecrackerBinaries, rates: Rates
    ) -> None:
        self.version = binaries.version
        self._binaries = binaries
        self._rates = rates
        # The kernel takes the last of two values.
        self._kernel_arguments = " ".join(
            [kernel_arguments(architecture, False), *architecture.firecracker_kernel_arguments]
        )
        # Its makers promise a restore only on the same CPU and series of the host's kernel.
        host_kernel = ".".join(os.uname().release.split(".")[:2])
        series = self.version.rpartition(".")[0]
        self.compatibility = (
            f"firecracker-{series}-{architecture.name}-linux{host_kernel}-{fingerprint(host_cpu())}"
        )
        boot = requests.to_boot(Size(), self._kernel_arguments, Rates())
        self.boot_fingerprint = fingerprint(self.compatibility, self.version, repr(boot))

    def overhead_mib(self, size: Size) -> int:
        page_tables_mib = size.memory_mib // 128
        return _OWN_MEMORY_MIB + page_tables_mib + 8 * size.cpus

    def spawn(self, cell: Cell, origin: GuestImage | SavedState) -> Spawned:
        os.mkfifo(cell.folder / CONSOLE_FILE)
        (cell.folder / SAVED_STATE_FILE).touch()
        if isinstance(origin, SavedState):
            reflink(origin.folder / MEMORY_FILE, cell.saved_memory)
            read_only = {requests.STATE_TO_LOAD: origin.folder / DEVICE_STATE_FILE}
        else:
            cell.saved_memory.touch()
            read_only = boot_files(origin)
        program, base = self._binaries.firecracker, cell.folder / "jail"
        jail = Jail(
            # Where the jailer will look for it.
            root=Path(base, program.name, _JAIL_ID, "root"),
            read_only=read_only,
            writable={
                requests.CONSOLE: cell.folder / CONSOLE_FILE,
                requests.SAVED_STATE: cell.folder / SAVED_STATE_FILE,
                requests.SAVED_MEMORY: cell.saved_memory,
            },
            spare_bytes=program.stat().st_size + _MIB,
            entered_by_command=True,
        )
        largest_file = max(cell.disk.stat().st_size, cell.size.memory_mib * _MIB)
        command = [
            str(self._binaries.jailer),
            *("--id", _JAIL_ID, "--exec-file", str(program), "--chroot-base-dir", str(base)),
            *("--uid", str(cell.network.uid), "--gid", str(cell.network.uid)),
            *("--resource-limit", f"fsize={largest_file}"),
            "--",
            *("--api-sock", SOCKET_IN_JAIL, "--level", "Warn"),
        ]
        stdin = origin.memory_fd if isinstance(origin, SavedState) else None
        return spawn_jailed(cell, command, jail, stdin=stdin)

    async def start(self, cell: Cell, process: Process, origin: GuestImage | SavedState) -> Vm:
        if isinstance(origin, SavedState):
            set_up = requests.to_load(self._rates)
        else:
            set_up = requests.to_boot(cell.size, self._kernel_arguments, self._rates)
        return await FirecrackerVm.connect(cell, process, set_up)

    async def attach(self, cell: Cell, process: Process) -> Vm:
        return await FirecrackerVm.connect(cell, process)
