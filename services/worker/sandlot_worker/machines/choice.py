"""Which VMM this host runs, and why."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from sandlot_shared.settings import HostSettings
from sandlot_worker.architectures import guest_architecture, is_foreign
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.host.programs import HostError
from sandlot_worker.vmm.firecracker import Firecracker
from sandlot_worker.vmm.firecracker_binaries import find_firecracker
from sandlot_worker.vmm.interface import Rates, Vmm
from sandlot_worker.vmm.qemu import Qemu

# Why a VMM cannot use KVM here, or None if it can.
Trial = Callable[[Vmm], Awaitable[str | None]]


@dataclass(frozen=True)
class Choice:
    vmm: Vmm
    reason: str


async def choose_vmm(settings: HostSettings, trial: Trial, in_use: str | None = None) -> Choice:
    """`in_use` runs sandboxes that outlived a worker. Raises `HostError` for a wish in vain."""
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

    async def hindrance(vmm: Vmm) -> str | None:
        return None if settings.accelerator == "kvm" else await trial(vmm)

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
            if why := no_kvm or (None if in_use else await hindrance(firecracker)):
                raise HostError(why)
            return Choice(firecracker, "Firecracker is installed, and KVM is there for it.")
        except HostError as error:
            why_qemu = f"Firecracker cannot run: {error}"
            if wanted == "firecracker":
                raise HostError(why_qemu) from None

    if no_kvm is None:
        qemu = await in_thread(Qemu, architecture, "kvm", rates)
        if (no_kvm := await hindrance(qemu)) is None:
            return Choice(qemu, f"{why_qemu}. QEMU uses KVM.")
    qemu = await in_thread(Qemu, architecture, "tcg", rates)
    because = " for the same reason" if why_qemu.endswith(no_kvm) else f": {no_kvm}"
    return Choice(qemu, f"{why_qemu}. QEMU emulates the CPU{because}.")
