"""The QEMU adapter: how its process is started."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

from sandlot_guest.protocol import GUEST_MAC
from sandlot_shared.layers import DEVICE_STATE_FILE
from sandlot_shared.sizes import Size
from sandlot_worker.architectures import Architecture
from sandlot_worker.guest_image import GuestImage, host_tsc_khz, kernel_arguments
from sandlot_worker.host.files import bounded_memory_file
from sandlot_worker.host.processes import Process
from sandlot_worker.host.programs import HostError, find_program, run_program
from sandlot_worker.vmm import qemu_vm, qmp
from sandlot_worker.vmm.interface import (
    CONSOLE_BYTES,
    Accelerator,
    Cell,
    Rates,
    SavedState,
    Spawned,
    Vm,
    fingerprint,
)
from sandlot_worker.vmm.jail import (
    DISK_IN_JAIL,
    INITRAMFS_IN_JAIL,
    KERNEL_IN_JAIL,
    Jail,
    boot_files,
    spawn_jailed,
)
from sandlot_worker.vmm.kvm import host_cpu

# With less, Python in the guest starts several times slower.
_TRANSLATION_CACHE_MIB = 128
_OWN_MEMORY_MIB = 128
_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_LIBRARY_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")


class Qemu:
    name = "qemu"
    most_cpus = 255

    def __init__(self, architecture: Architecture, accelerator: Accelerator, rates: Rates) -> None:
        """Blocks."""
        self._rates = rates
        self.accelerator = accelerator
        self._architecture = architecture
        self._binary = Path(find_program(architecture.qemu_binary)).resolve()
        banner = run_program(str(self._binary), "--version").partition("\n")[0]
        version = re.search(r"\d+\.\d+\.\d+", banner)
        if version is None:
            raise HostError(f"{self._binary} gave no version: {banner}")
        self.version = version[0]
        self._installation = _installation(self._binary)
        self._kernel_arguments = kernel_arguments(architecture, accelerator == "tcg")
        # Within one stable series, QEMU keeps its saved state loadable.
        series = self.version.rpartition(".")[0]
        cpu = _counter_class(architecture) if accelerator == "tcg" else host_cpu()
        digest = fingerprint(cpu, *self._hardware())
        self.compatibility = f"qemu-{series}-{architecture.name}-{accelerator}-{digest}"
        self.boot_fingerprint = fingerprint(
            self.compatibility, banner, self._kernel_arguments, *self._options(Size())
        )

    def overhead_mib(self, size: Size) -> int:
        page_tables_mib = size.memory_mib // 128
        cache_mib = _TRANSLATION_CACHE_MIB if self.accelerator == "tcg" else 0
        return _OWN_MEMORY_MIB + page_tables_mib + cache_mib + 8 * size.cpus

    def spawn(self, cell: Cell, origin: GuestImage | SavedState) -> Spawned:
        if self._rates.network_mib_per_s:
            cell.network.limit_rate(self._rates.network_mib_per_s)
        command = [str(self._binary), *self._options(cell.size), *self._drive()]
        visible = dict(self._installation)
        fds: list[int] = []
        with ExitStack() as opened:

            def hand_over(fd: int) -> int:
                opened.callback(os.close, fd)
                fds.append(fd)
                return fd

            if isinstance(origin, SavedState):
                memory, share = hand_over(os.dup(origin.memory_fd)), "off"
                state = hand_over(os.open(origin.folder / DEVICE_STATE_FILE, os.O_RDONLY))
                # Loading starts when `start` says so, but only we know the descriptor's number.
                (cell.folder / qemu_vm.INCOMING_FILE).write_text(f"fd:{state}")
                command += ["-incoming", "defer"]
            else:
                size_bytes = cell.size.memory_mib * 1024**2
                memory, share = hand_over(bounded_memory_file(qemu_vm.RAM_MEMFD, size_bytes)), "on"
                visible |= boot_files(origin)
                command += ["-kernel", KERNEL_IN_JAIL, "-initrd", INITRAMFS_IN_JAIL]
                command += ["-append", self._kernel_arguments]
            hand_over(os.memfd_create(qemu_vm.DEVICE_STATE_MEMFD))
            control = hand_over(qmp.listen(cell.folder / qemu_vm.SOCKET_FILE).detach())
            command += [
                "-object",
                f"memory-backend-file,id=ram,size={cell.size.memory_mib}M,"
                f"mem-path=/proc/self/fd/{memory},share={share}",
                *("-netdev", f"tap,id=net,fd={hand_over(cell.network.open_tap())}"),
                *("-chardev", f"socket,id=qmp,fd={control},server=on,wait=off"),
                *("-mon", "chardev=qmp,mode=control"),
            ]
            devices = ["/dev/null", "/dev/urandom"]
            if self.accelerator == "kvm":
                devices.append("/dev/kvm")
            jail = Jail(root=cell.folder / "jail", read_only=visible, devices=devices)
            return spawn_jailed(cell, command, jail, fds=fds)

    async def start(self, cell: Cell, process: Process, origin: GuestImage | SavedState) -> Vm:
        return await qemu_vm.QemuVm.connect(cell, load=isinstance(origin, SavedState))

    async def attach(self, cell: Cell, process: Process) -> Vm:
        return await qemu_vm.QemuVm.connect(cell, load=False)

    def _hardware(self) -> list[str]:
        """All that must be alike between saving and loading. A change strands saved memory."""
        emulated = self.accelerator == "tcg"
        machine = [
            self._architecture.qemu_machine,
            *self._architecture.qemu_machine_options,
            "memory-backend=ram",
            # Saved device state has neither this trailer nor the configuration section.
            "suppress-vmdesc=on",
        ]
        return [
            *("-machine", ",".join(machine)),
            *("-global", "migration.send-configuration=off"),
            *("-cpu", self._architecture.qemu_emulated_cpu if emulated else "host"),
            *("-serial", f"chardev:{qemu_vm.CONSOLE}"),
            *("-global", "virtio-mmio.force-legacy=false"),
            *("-device", "virtio-blk-device,drive=root"),
            *("-device", f"virtio-net-device,netdev=net,mac={GUEST_MAC}"),
        ]

    def _options(self, size: Size) -> list[str]:
        emulated = self.accelerator == "tcg"
        return [
            *self._hardware(),
            *("-nodefaults", "-no-user-config", "-display", "none", "-S"),
            *("-sandbox", _SECCOMP),
            *("-accel", f"tcg,tb-size={_TRANSLATION_CACHE_MIB}" if emulated else "kvm"),
            *("-smp", str(size.cpus), "-m", f"{size.memory_mib}M"),
            # QEMU stays when its guest stops, so that a worker can read why, even a later one.
            *("-action", "reboot=shutdown,shutdown=pause"),
            *("-chardev", f"ringbuf,id={qemu_vm.CONSOLE},size={CONSOLE_BYTES}"),
        ]

    def _drive(self) -> list[str]:
        options = [
            f"id=root,file={DISK_IN_JAIL},format=raw,if=none,discard=unmap",
            # By default a full volume would pause the VM behind the worker's back.
            "werror=report,rerror=report",
            # Zero means no limit.
            f"throttling.bps-total={(self._rates.disk_mib_per_s or 0) * 1024**2}",
            f"throttling.iops-total={self._rates.disk_operations_per_s or 0}",
        ]
        return ["-drive", ",".join(options)]


def _counter_class(architecture: Architecture) -> str:
    """All that an emulated guest takes from the host's CPU: it keeps time by its counter."""
    rate_khz = host_tsc_khz() if architecture.has_tsc else None
    # The measured rate wavers between boots around a multiple of 50 MHz, so no step lies on one.
    return str((rate_khz + 25_000) // 100_000) if rate_khz else ""


def _installation(binary: Path) -> dict[str, Path]:
    """The program, its libraries and its firmware, each under its usual path."""
    prefix = binary.parent.parent
    wanted = [binary, *map(Path, _LIBRARY_FOLDERS), prefix / "lib"]
    wanted += [prefix / "share/qemu", prefix / "share/seabios"]
    return {str(path): path for path in wanted if path.exists()}
