"""What the worker asks of a VMM. Each adapter passes the suite in `tests/vmm`."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from sandlot_shared.layers import Range
from sandlot_shared.sizes import Size
from sandlot_worker.guest_image import GuestImage
from sandlot_worker.host.cgroups import Cgroup
from sandlot_worker.host.network import Network
from sandlot_worker.host.processes import Process

Accelerator = Literal["kvm", "tcg"]

CONSOLE_BYTES = 16 * 1024


class VmmError(Exception):
    """The VMM refused a request, or is gone."""


@dataclass(frozen=True)
class Rates:
    """One VM's limits. The network's holds for each direction."""

    disk_mib_per_s: int | None = None
    disk_operations_per_s: int | None = None
    network_mib_per_s: float | None = None


@dataclass(frozen=True)
class Cell:
    """All that the host gives to one VM. The caller makes it and removes it."""

    size: Size
    # For the adapter's own files, such as its control socket.
    folder: Path
    disk: Path
    # A free name on the disk's volume, for a VMM that saves memory through a file of its own.
    saved_memory: Path
    network: Network
    cgroup: Cgroup


@dataclass(frozen=True)
class SavedState:
    """A folder that `Vm.save` filled, and a copy of its memory file: sealed, or one VM's own."""

    folder: Path
    memory_fd: int


class Vm(Protocol):
    """The control channel of one VMM process. Callers bound each call's time."""

    @property
    def paused(self) -> bool:
        """What the VMM last reported, even if the call that caused it was given up."""

    async def pause(self) -> None: ...

    async def resume(self) -> None: ...

    async def save(self, folder: Path, basis: Path | None) -> list[Range]:
        """Write a paused VM's device state and memory, and return where that differs from `basis`.

        `basis` is the memory file that the VM was restored from, or one that it saved earlier.
        The caller has put a reflink of it in `folder`. A booted VM may have none, which stands
        for zeros. Nothing is synced.
        """

    async def wait_for_guest_stop(self) -> None:
        """Returns once the guest has powered off or reset. Raises if the VMM goes first."""

    async def console_tail(self) -> str:
        """The last few KiB of the serial console."""

    def close(self) -> None:
        """Drop the channel. The VM carries on."""


@dataclass(frozen=True)
class Spawned:
    process: Process
    # A file of bounded size that takes the VMM's own complaints. The caller closes it.
    log_fd: int


class Vmm(Protocol):
    """Starting takes two steps, so that the caller owns the process before anything can wait."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...

    @property
    def accelerator(self) -> Accelerator: ...

    @property
    def most_cpus(self) -> int: ...

    @property
    def compatibility(self) -> str:
        """Saved state loads only where this is equal: the VMM's release, its board and the CPU.

        It outlasts a reboot of the host, and a change of the guest image.
        """

    @property
    def boot_fingerprint(self) -> str:
        """All that shapes a booted guest, beside its image and its size."""

    def overhead_mib(self, size: Size) -> int:
        """The memory that the VMM may use beyond its guest's."""

    def spawn(self, cell: Cell, origin: GuestImage | SavedState) -> Spawned:
        """Start a jailed process that outlives this one. Blocks."""

    async def start(self, cell: Cell, process: Process, origin: GuestImage | SavedState) -> Vm:
        """Have the spawned process boot or load `origin`. The VM is then paused."""

    async def attach(self, cell: Cell, process: Process) -> Vm:
        """Take over a VM that another process started."""


def fingerprint(*facts: str) -> str:
    return hashlib.sha256("\0".join(facts).encode()).hexdigest()[:16]
