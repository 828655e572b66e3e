"""The Firecracker adapter: starts its process under Firecracker's own jailer."""

import os
from pathlib import Path

from sandlot_guest.protocol import MAX_ROOT_DISK_BYTES
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import DEVICE_STATE_FILE, MEMORY_FILE
from sandlot_shared.runtime.files import reflink
from sandlot_worker.microvm.architectures import Architecture
from sandlot_worker.microvm.guest_image import GuestImage, kernel_arguments
from sandlot_worker.microvm.host.kvm_pit import limit_pit_threads
from sandlot_worker.microvm.host.processes import Process
from sandlot_worker.microvm.vmm import disk_error_trap
from sandlot_worker.microvm.vmm import firecracker_requests as requests
from sandlot_worker.microvm.vmm.firecracker_api import SOCKET_IN_JAIL
from sandlot_worker.microvm.vmm.firecracker_binaries import FirecrackerBinaries
from sandlot_worker.microvm.vmm.firecracker_vm import (
    CONSOLE_FILE,
    DISK_ERRORS_FILE,
    SAVED_STATE_FILE,
    FirecrackerVm,
)
from sandlot_worker.microvm.vmm.interface import (
    BOOT_DEVICES,
    Accelerator,
    Rates,
    SavedState,
    Spawned,
    Vm,
    VmResources,
    fingerprint,
)
from sandlot_worker.microvm.vmm.jail import Jail, boot_files, spawn_jailed
from sandlot_worker.microvm.vmm.kvm import (
    former_cpu_descriptions,
    guest_cpu_features,
    host_cpu_model,
)

_MIB = 1024**2
# Covers its heap, the jail's copy of its binary, and the page cache of a save that is being
# written.
_OWN_MEMORY_MIB = 128
_JAIL_ID = "vm"


class Firecracker:
    name = "firecracker"
    accelerator: Accelerator = "kvm"
    max_cpus = 32

    def __init__(
        self, architecture: Architecture, binaries: FirecrackerBinaries, rates: Rates
    ) -> None:
        self.version = binaries.version
        self._binaries = binaries
        self._rates = rates
        # These come last, because the kernel uses the last value of a repeated argument.
        self._kernel_arguments = " ".join(
            [kernel_arguments(architecture, False), *architecture.firecracker_kernel_arguments]
        )
        # Firecracker supports a restore only on the same CPU and the same series of the host's
        # kernel.
        host_kernel = ".".join(os.uname().release.split(".")[:2])
        series = self.version.rpartition(".")[0]
        kind = f"firecracker-{series}-{architecture.name}-linux{host_kernel}"
        self.compatibility = f"{kind}-{fingerprint(host_cpu_model())}"
        self.cpu_features = guest_cpu_features()
        self.former_compatibilities = tuple(
            f"{kind}-{fingerprint(cpu)}" for cpu in former_cpu_descriptions()
        )
        boot = requests.to_boot(Size(), BOOT_DEVICES, self._kernel_arguments, Rates())
        self.boot_fingerprint = fingerprint(
            self.compatibility, self.cpu_features, self.version, repr(boot)
        )

    def overhead_mib(self, size: Size) -> int:
        page_tables_mib = size.memory_mib // 128
        return _OWN_MEMORY_MIB + page_tables_mib + 8 * size.cpus

    def spawn(self, resources: VmResources, origin: GuestImage | SavedState) -> Spawned:
        os.mkfifo(resources.folder / CONSOLE_FILE)
        (resources.folder / SAVED_STATE_FILE).touch()
        if isinstance(origin, SavedState):
            reflink(origin.folder / MEMORY_FILE, resources.saved_memory)
            read_only = {requests.STATE_TO_LOAD: origin.folder / DEVICE_STATE_FILE}
        else:
            resources.saved_memory.touch()
            read_only = boot_files(origin)
        program, base = self._binaries.firecracker, resources.folder / "jail"
        jail = Jail(
            # This is the path at which the jailer expects the root.
            root=Path(base, program.name, _JAIL_ID, "root"),
            read_only=read_only,
            writable={
                requests.CONSOLE: resources.folder / CONSOLE_FILE,
                requests.SAVED_STATE: resources.folder / SAVED_STATE_FILE,
                requests.SAVED_MEMORY: resources.saved_memory,
            },
            spare_bytes=program.stat().st_size + _MIB,
            entered_by_command=True,
        )
        # The limit cannot be raised later, when the disk grows or a drive gets a volume.
        sizes = resources.disk.stat().st_size, resources.size.memory_mib * _MIB
        largest_file = max(MAX_ROOT_DISK_BYTES, *sizes)
        command = [
            str(self._binaries.jailer),
            *("--id", _JAIL_ID, "--exec-file", str(program), "--chroot-base-dir", str(base)),
            *("--uid", str(resources.network.uid), "--gid", str(resources.network.uid)),
            *("--resource-limit", f"fsize={largest_file}"),
            "--",
            *("--api-sock", SOCKET_IN_JAIL, *disk_error_trap.LOG_OPTIONS),
        ]
        stdin = origin.memory_fd if isinstance(origin, SavedState) else None
        errors_fd = disk_error_trap.make_pipe(resources.folder / DISK_ERRORS_FILE)
        try:
            spawned = spawn_jailed(resources, command, jail, stdin=stdin, stdout=errors_fd)
            # The first thread serves the devices.
            disk_error_trap.arm(errors_fd, spawned.process.pid)
        finally:
            os.close(errors_fd)
        return spawned

    async def start(
        self, resources: VmResources, process: Process, origin: GuestImage | SavedState
    ) -> Vm:
        if isinstance(origin, SavedState):
            set_up = requests.to_load(resources.devices, self._rates)
        else:
            set_up = requests.to_boot(
                resources.size, resources.devices, self._kernel_arguments, self._rates
            )
        vm = await FirecrackerVm.connect(resources, process, set_up)
        limit_pit_threads(resources.cgroup, process.pid)
        return vm

    async def attach(self, resources: VmResources, process: Process) -> Vm:
        return await FirecrackerVm.connect(resources, process)
