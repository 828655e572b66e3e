"""The QEMU adapter: builds its command line and starts its process."""

import fcntl
import os
import re
from contextlib import ExitStack
from pathlib import Path

from sandlot_guest.protocol import GUEST_MAC
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import DEVICE_STATE_FILE, Devices
from sandlot_worker.microvm.architectures import Architecture
from sandlot_worker.microvm.guest_image import GuestImage, host_tsc_khz, kernel_arguments
from sandlot_worker.microvm.host.files import bounded_memory_file, is_sealed
from sandlot_worker.microvm.host.processes import Process
from sandlot_worker.microvm.host.programs import HostError, find_program, run_program
from sandlot_worker.microvm.vmm import qemu_discards, qemu_vm, qmp
from sandlot_worker.microvm.vmm.interface import (
    BOOT_DEVICES,
    CONSOLE_BYTES,
    MAX_DEVICE_STATE_BYTES,
    ROOT_DRIVE,
    Accelerator,
    Rates,
    SavedState,
    Spawned,
    Vm,
    VmmError,
    VmResources,
    fingerprint,
    spare_drive_names,
)
from sandlot_worker.microvm.vmm.jail import (
    INITRAMFS_IN_JAIL,
    KERNEL_IN_JAIL,
    Jail,
    boot_files,
    path_in_jail,
    spawn_jailed,
)
from sandlot_worker.microvm.vmm.kvm import (
    former_cpu_descriptions,
    guest_cpu_features,
    host_cpu_model,
)

# With less, Python in the guest starts several times slower.
_TRANSLATION_CACHE_MIB = 128
_OWN_MEMORY_MIB = 128
_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_LIBRARY_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")


class Qemu:
    name = "qemu"
    max_cpus = 255

    def __init__(self, architecture: Architecture, accelerator: Accelerator, rates: Rates) -> None:
        """Runs QEMU to learn its version. Blocking."""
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
        kind = f"qemu-{series}-{architecture.name}-{accelerator}"
        if accelerator == "tcg":
            cpu, self.cpu_features, former_cpus = _rounded_tsc_rate(architecture), "", []
        else:
            cpu, self.cpu_features = host_cpu_model(), guest_cpu_features()
            former_cpus = former_cpu_descriptions()
        # Saved state names its further devices itself, so they are no part of the key.
        hardware = self._hardware(Devices())
        self.compatibility = f"{kind}-{fingerprint(cpu, *hardware)}"
        self.former_compatibilities = tuple(
            f"{kind}-{fingerprint(each, *hardware)}" for each in former_cpus
        )
        boot = (banner, self._kernel_arguments, *self._options(Size(), BOOT_DEVICES))
        self.boot_fingerprint = fingerprint(self.compatibility, self.cpu_features, *boot)

    def overhead_mib(self, size: Size) -> int:
        page_tables_mib = size.memory_mib // 128
        cache_mib = _TRANSLATION_CACHE_MIB if self.accelerator == "tcg" else 0
        return _OWN_MEMORY_MIB + page_tables_mib + cache_mib + 8 * size.cpus

    def spawn(self, resources: VmResources, origin: GuestImage | SavedState) -> Spawned:
        if self._rates.network_mib_per_s:
            resources.network.limit_rate(self._rates.network_mib_per_s)
        command = [str(self._binary), *self._options(resources.size, resources.devices)]
        for name in (ROOT_DRIVE, *resources.spare_drives):
            command += self._drive(name)
        visible = dict(self._installation)
        fds: list[int] = []
        stdin, seccomp_filter = None, b""
        with ExitStack() as opened:

            def pass_fd(fd: int) -> int:
                opened.callback(os.close, fd)
                fds.append(fd)
                return fd

            if isinstance(origin, SavedState):
                stdin, memory, share = origin.memory_fd, 0, "off"
                if is_sealed(origin.memory_fd):
                    seccomp_filter = qemu_discards.seccomp_filter()
                state = pass_fd(_pipe_of(origin.folder / DEVICE_STATE_FILE))
                # `start` begins the load later, and needs the descriptor's number for that.
                (resources.folder / qemu_vm.INCOMING_FILE).write_text(f"fd:{state}")
                command += ["-incoming", "defer"]
            else:
                size_bytes = resources.size.memory_mib * 1024**2
                memory, share = pass_fd(bounded_memory_file(qemu_vm.RAM_MEMFD, size_bytes)), "on"
                visible |= boot_files(origin)
                command += ["-kernel", KERNEL_IN_JAIL, "-initrd", INITRAMFS_IN_JAIL]
                command += ["-append", self._kernel_arguments]
            pass_fd(os.memfd_create(qemu_vm.DEVICE_STATE_MEMFD))
            control = pass_fd(qmp.listen(resources.folder / qemu_vm.SOCKET_FILE).detach())
            command += [
                "-object",
                f"memory-backend-file,id=ram,size={resources.size.memory_mib}M,"
                f"mem-path=/proc/self/fd/{memory},share={share}",
                *("-netdev", f"tap,id=net,fd={pass_fd(resources.network.open_tap())}"),
                *("-chardev", f"socket,id=qmp,fd={control},server=on,wait=off"),
                *("-mon", "chardev=qmp,mode=control"),
            ]
            devices = ["/dev/null", "/dev/urandom"]
            if self.accelerator == "kvm":
                devices.append("/dev/kvm")
            jail = Jail(
                root=resources.folder / "jail",
                read_only=visible,
                devices=devices,
                seccomp_filter=seccomp_filter,
            )
            return spawn_jailed(resources, command, jail, fds=fds, stdin=stdin)

    async def start(
        self, resources: VmResources, process: Process, origin: GuestImage | SavedState
    ) -> Vm:
        return await qemu_vm.QemuVm.connect(resources, load=isinstance(origin, SavedState))

    async def attach(self, resources: VmResources, process: Process) -> Vm:
        return await qemu_vm.QemuVm.connect(resources, load=False)

    def _hardware(self, devices: Devices) -> list[str]:
        """The options that must match between saving and loading.

        Changing them makes all saved memory unloadable.
        """
        emulated = self.accelerator == "tcg"
        machine = [
            self._architecture.qemu_machine,
            *self._architecture.qemu_machine_options,
            "memory-backend=ram",
            # Saved device state has neither this trailer nor the configuration section.
            "suppress-vmdesc=on",
        ]
        fixed = [_disk_device(ROOT_DRIVE), f"virtio-net-device,netdev=net,mac={GUEST_MAC}"]
        spare = [_disk_device(name) for name in spare_drive_names(devices)]
        attached = (
            spare[::-1] + fixed if self._architecture.qemu_reverses_devices else fixed + spare
        )
        if devices.balloon:
            attached.append("virtio-balloon-device,free-page-reporting=on")
        return [
            *("-machine", ",".join(machine)),
            *("-global", "migration.send-configuration=off"),
            *("-cpu", self._architecture.qemu_emulated_cpu if emulated else "host"),
            *("-serial", f"chardev:{qemu_vm.CONSOLE}"),
            *("-global", "virtio-mmio.force-legacy=false"),
            *(word for device in attached for word in ("-device", device)),
        ]

    def _options(self, size: Size, devices: Devices) -> list[str]:
        emulated = self.accelerator == "tcg"
        return [
            *self._hardware(devices),
            *("-nodefaults", "-no-user-config", "-display", "none", "-S"),
            *("-sandbox", _SECCOMP),
            *("-accel", f"tcg,tb-size={_TRANSLATION_CACHE_MIB}" if emulated else "kvm"),
            *("-smp", str(size.cpus), "-m", f"{size.memory_mib}M"),
            # QEMU keeps running after its guest stops, so that this worker or a later one can read
            # the reason.
            *("-action", "reboot=shutdown,shutdown=pause"),
            *("-chardev", f"ringbuf,id={qemu_vm.CONSOLE},size={CONSOLE_BYTES}"),
        ]

    def _drive(self, name: str) -> list[str]:
        options = [
            f"id={name},file={path_in_jail(name)},format=raw,if=none,discard=unmap",
            # Pause on a disk error. A guest that saw the error would drop its data and carry on.
            "werror=stop,rerror=stop",
            # All drives share the limits. Zero means none.
            "throttling.group=drives",
            f"throttling.bps-total={(self._rates.disk_mib_per_s or 0) * 1024**2}",
            f"throttling.iops-total={self._rates.disk_operations_per_s or 0}",
        ]
        return ["-drive", ",".join(options)]


def _disk_device(drive: str) -> str:
    return f"virtio-blk-device,drive={drive}"


def _pipe_of(device_state: Path) -> int:
    """Returns a pipe that holds the device state.

    QEMU 11 cannot load from a regular file's descriptor, and versions before 8.2 have no `file:`
    URI.
    """
    if device_state.stat().st_size > MAX_DEVICE_STATE_BYTES:
        raise VmmError(f"the device state is larger than {MAX_DEVICE_STATE_BYTES} bytes")
    content = device_state.read_bytes()
    reader, writer = os.pipe()
    try:
        with open(writer, "wb") as pipe:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, len(content))
            pipe.write(content)
    except BaseException:
        os.close(reader)
        raise
    return reader


def _rounded_tsc_rate(architecture: Architecture) -> str:
    """The host's TSC rate, rounded. An emulated guest depends on nothing else of the CPU."""
    rate_khz = host_tsc_khz() if architecture.has_tsc else None
    # The measured rate varies between boots around a multiple of 50 MHz, so the rounding boundaries
    # lie between those.
    return str((rate_khz + 25_000) // 100_000) if rate_khz else ""


def _installation(binary: Path) -> dict[str, Path]:
    """The program, its libraries and its firmware, each under its usual path."""
    prefix = binary.parent.parent
    wanted = [binary, *map(Path, _LIBRARY_FOLDERS), prefix / "lib"]
    wanted += [prefix / "share/qemu", prefix / "share/seabios"]
    return {str(path): path for path in wanted if path.exists()}
