"""All that differs between x86-64 and arm64."""

import platform
from typing import Literal

from msgspec import Struct

from sandlot_shared.runtime.settings import HostSettings


class Architecture(Struct, frozen=True, kw_only=True):
    name: str
    debian_name: str
    multiarch_triplet: str
    dynamic_loader: str
    elf_machine: int
    # The number of a system call that the C library has no function for.
    sched_setattr: int
    # The numbers of the system calls that a seccomp filter of ours names.
    openat: int
    close: int
    fallocate: int
    kernel_package: str
    # A bzImage wraps a compressed ELF file, which must be extracted for the VMMs. An Image boots as
    # it is.
    kernel_format: Literal["bzImage", "Image"]
    kernel_arguments: tuple[str, ...]
    emulated_kernel_arguments: tuple[str, ...]
    # Whether an emulated guest keeps time by the host's time stamp counter.
    has_tsc: bool
    qemu_binary: str
    qemu_package: str
    qemu_machine: str
    qemu_machine_options: tuple[str, ...]
    qemu_emulated_cpu: str
    # Whether a guest finds the last device of the command line first. `virt` gives devices falling
    # addresses, and its device tree lists the lowest first: see QEMU's `create_virtio_devices`.
    qemu_reverses_devices: bool
    console_device: str
    firecracker_kernel_arguments: tuple[str, ...]


X86_64 = Architecture(
    name="x86_64",
    debian_name="amd64",
    multiarch_triplet="x86_64-linux-gnu",
    dynamic_loader="lib64/ld-linux-x86-64.so.2",
    elf_machine=62,
    sched_setattr=314,
    openat=257,
    close=3,
    fallocate=285,
    kernel_package="linux-image-cloud-amd64",
    kernel_format="bzImage",
    # reboot=t resets by a triple fault. The default is the firmware, which a clone does not have.
    kernel_arguments=("reboot=t", "pci=off", "i8042.noaux", "i8042.nomux", "i8042.dumbkbd"),
    # A busy host makes the emulated timers disagree, and the kernel would give up the TSC.
    emulated_kernel_arguments=("tsc=reliable", "no_timer_check"),
    has_tsc=True,
    qemu_binary="qemu-system-x86_64",
    qemu_package="qemu-system-x86",
    qemu_machine="microvm",
    qemu_machine_options=("rtc=on",),
    # x86-64-v2, which common wheels need. Wider vectors would only be slower to emulate.
    # Without arat the kernel never stops its tick, and an idle guest takes 3% of a core.
    qemu_emulated_cpu="qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand,+arat",
    qemu_reverses_devices=False,
    console_device="ttyS0",
    # Firecracker would treat a triple fault as an error of its own.
    firecracker_kernel_arguments=("reboot=k",),
)

ARM64 = Architecture(
    name="aarch64",
    debian_name="arm64",
    multiarch_triplet="aarch64-linux-gnu",
    dynamic_loader="lib/ld-linux-aarch64.so.1",
    elf_machine=183,
    sched_setattr=274,
    openat=56,
    close=57,
    fallocate=47,
    kernel_package="linux-image-cloud-arm64",
    kernel_format="Image",
    kernel_arguments=(),
    emulated_kernel_arguments=(),
    has_tsc=False,
    qemu_binary="qemu-system-aarch64",
    qemu_package="qemu-system-arm",
    qemu_machine="virt",
    qemu_machine_options=("gic-version=max",),
    qemu_emulated_cpu="cortex-a72",
    qemu_reverses_devices=True,
    console_device="ttyAMA0",
    firecracker_kernel_arguments=("console=ttyS0",),
)

ARCHITECTURES = {architecture.name: architecture for architecture in (X86_64, ARM64)}


class UnsupportedArchitecture(Exception):
    pass


def host_architecture() -> Architecture:
    name = platform.machine()
    if name not in ARCHITECTURES:
        raise UnsupportedArchitecture(f"sandboxes need an x86-64 or arm64 host, not {name}")
    return ARCHITECTURES[name]


def guest_architecture(settings: HostSettings) -> Architecture:
    name = settings.guest_architecture
    return ARCHITECTURES[name] if name else host_architecture()


def is_foreign(architecture: Architecture) -> bool:
    """Whether the architecture differs from the host's, so that it has to be emulated."""
    return architecture != host_architecture()
