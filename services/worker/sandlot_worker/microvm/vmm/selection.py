"""Chooses the VMM: Firecracker, then QEMU on KVM, then QEMU with an emulated CPU."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.architectures import guest_architecture, is_foreign
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.vmm.firecracker import Firecracker
from sandlot_worker.microvm.vmm.firecracker_binaries import find_firecracker
from sandlot_worker.microvm.vmm.interface import Rates, Vmm
from sandlot_worker.microvm.vmm.qemu import Qemu

# Returns why a VMM cannot use KVM here, or None if it can.
KvmProbe = Callable[[Vmm], Awaitable[str | None]]


@dataclass(frozen=True)
class VmmChoice:
    vmm: Vmm
    reason: str


async def choose_vmm(
    settings: HostSettings, probe: KvmProbe, in_use: str | None = None
) -> VmmChoice:
    """Raises `HostError` if the settings ask for a VMM that cannot run.

    `in_use` names the VMM of sandboxes that outlived the previous worker. It must be kept.
    """
    architecture = guest_architecture(settings)
    rates = Rates(
        settings.disk_mib_per_s, settings.disk_operations_per_s, settings.network_mib_per_s
    )
    if in_use and settings.vmm not in ("auto", in_use):
        raise HostError(
            f"sandboxes still run on {in_use}; stop them with `sandlot down` before "
            f"changing to {settings.vmm}"
        )
    wanted = in_use or settings.vmm

    async def kvm_failure(vmm: Vmm) -> str | None:
        return None if settings.accelerator == "kvm" else await probe(vmm)

    no_kvm = None
    if is_foreign(architecture):
        no_kvm = f"the guest is {architecture.name}, which this host is not"
    elif settings.accelerator == "tcg":
        no_kvm = "SANDLOT_ACCELERATOR is tcg"

    if wanted == "qemu":
        why_qemu = "Sandboxes already run on QEMU" if in_use else "QEMU was asked for"
    else:
        try:
            binaries = await in_thread(find_firecracker, settings)
            firecracker = Firecracker(architecture, binaries, rates)
            if why := no_kvm or (None if in_use else await kvm_failure(firecracker)):
                raise HostError(why)
            return VmmChoice(firecracker, "Firecracker is installed, and KVM is there for it.")
        except HostError as error:
            why_qemu = f"Firecracker cannot run: {error}"
            if wanted == "firecracker":
                raise HostError(why_qemu) from None

    if no_kvm is None:
        qemu = await in_thread(Qemu, architecture, "kvm", rates)
        if (no_kvm := await kvm_failure(qemu)) is None:
            return VmmChoice(qemu, f"{why_qemu}. QEMU uses KVM.")
        if settings.allow_emulation is False:
            raise HostError(
                f"KVM does not work here: {no_kvm}. An emulated CPU is no security boundary, so a "
                "host that others reach does not fall back on one. Use a host with KVM, or set "
                "SANDLOT_ALLOW_EMULATION=true if you trust all code that its sandboxes run"
            )
    qemu = await in_thread(Qemu, architecture, "tcg", rates)
    because = " for the same reason" if why_qemu.endswith(no_kvm) else f": {no_kvm}"
    return VmmChoice(qemu, f"{why_qemu}. QEMU emulates the CPU{because}.")
