"""The interface that each VMM adapter implements. Both pass the suite in `tests/vmm`."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import Devices, Range
from sandlot_shared.protocol.wire import MAX_MOUNTS
from sandlot_worker.microvm.guest_image import GuestImage
from sandlot_worker.microvm.host.cgroups import Cgroup
from sandlot_worker.microvm.host.network import Network
from sandlot_worker.microvm.host.processes import Process

Accelerator = Literal["kvm", "tcg"]

# What a VM boots with. A restored one has the devices that it was saved with.
BOOT_DEVICES = Devices(spare_drives=MAX_MOUNTS, balloon=True)
ROOT_DRIVE = "root"

CONSOLE_BYTES = 16 * 1024
MAX_DEVICE_STATE_BYTES = 16 * 1024**2


class VmmError(Exception):
    """The VMM refused a request, or is gone."""


@dataclass(frozen=True)
class DiskError:
    """The host failed a request of the guest's disk, and the guest has not been told."""

    # Only a request that ran out of space can be retried. After any other error, written data may
    # be lost.
    out_of_space: bool
    message: str


class DiskFailed(VmmError):
    """The VMM cannot repeat a failed request, and was ended. The disk is as after a power cut."""

    def __init__(self, error: DiskError) -> None:
        super().__init__(error.message)
        self.error = error


@dataclass(frozen=True)
class Rates:
    """One VM's rate limits. The network's applies to each direction."""

    disk_mib_per_s: int | None = None
    disk_operations_per_s: int | None = None
    network_mib_per_s: float | None = None


@dataclass(frozen=True)
class VmResources:
    """What the host gives to one VM. The adapter's caller creates and removes all of it."""

    size: Size
    devices: Devices
    # For the adapter's own files, such as its control socket.
    folder: Path
    disk: Path
    # The file of each spare drive, by the drive's name.
    spare_drives: Mapping[str, Path]
    # An unused path on the disk's datastore, for a VMM that saves memory through a file of its own.
    saved_memory: Path
    network: Network
    cgroup: Cgroup


@dataclass(frozen=True)
class SavedState:
    """A folder that `Vm.save` wrote, and a copy of its memory file, sealed or private."""

    folder: Path
    memory_fd: int


class Vm(Protocol):
    """The control channel of one VMM process. Its calls have no timeouts, so callers add them."""

    @property
    def paused(self) -> bool:
        """What the VMM last reported, even if the call that caused it was canceled."""

    @property
    def disk_error(self) -> DiskError | None:
        """Set while the VM is paused on a failed disk request.

        `resume` retries the request, and `save` includes it in the saved state.
        """

    @property
    def saves_reported_pages(self) -> bool:
        """Whether `save` writes the pages that the guest has used and then reported as free."""

    async def wait_for_disk_error(self) -> DiskError:
        """Returns once `disk_error` is set. Raises if the VMM exits first."""

    async def pause(self) -> None: ...

    async def resume(self) -> None: ...

    async def announce_size(self, drive: str, size_bytes: int) -> None:
        """Tells a running guest that the file of one of its drives has grown to this size."""

    async def save(self, folder: Path, basis: Path | None) -> list[Range]:
        """Write a paused VM's device state and memory, and return where that differs from `basis`.

        `basis` is the memory file that the VM was restored from, or one that it saved earlier.
        The caller has put a reflink of it in `folder`. A booted VM may have none, which stands
        for zeros. Nothing is synced.
        """

    async def wait_for_guest_stop(self) -> None:
        """Returns once the guest has powered off or reset. Raises if the VMM exits first.

        The error is `DiskFailed` if a disk error ended the VMM.
        """

    async def console_tail(self) -> str:
        """The last few KiB of the serial console."""

    def close(self) -> None:
        """Closes the channel. The VM keeps running."""


@dataclass(frozen=True)
class Spawned:
    process: Process
    # A file of bounded size that receives the VMM's error messages. The caller closes it.
    log_fd: int


class Vmm(Protocol):
    """Starts VMs in two steps, `spawn` and `start`.

    So the caller owns the process, and can clean it up, before anything is awaited.
    """

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...

    @property
    def accelerator(self) -> Accelerator: ...

    @property
    def max_cpus(self) -> int: ...

    @property
    def compatibility(self) -> str:
        """A key of the VMM's release series, its virtual hardware and the CPU model.

        Saved state loads only on a host with the same key. The key does not change with a reboot of
        the host, or with the guest image.
        """

    @property
    def cpu_features(self) -> str:
        """The CPU features that guests get. Saved state loads only where none is missing."""

    @property
    def former_compatibilities(self) -> tuple[str, ...]:
        """The keys that this host has in older snapshots, which list no CPU features."""

    @property
    def boot_fingerprint(self) -> str:
        """A hash of everything that affects a booted guest, apart from its image and size."""

    def overhead_mib(self, size: Size) -> int:
        """The memory that the VMM may use beyond its guest's."""

    def spawn(self, resources: VmResources, origin: GuestImage | SavedState) -> Spawned:
        """Starts a jailed process that outlives the worker. Blocking."""

    async def start(
        self, resources: VmResources, process: Process, origin: GuestImage | SavedState
    ) -> Vm:
        """Have the spawned process boot or load `origin`. The VM is then paused."""

    async def attach(self, resources: VmResources, process: Process) -> Vm:
        """Take over a VM that another process started."""


def spare_drive_names(devices: Devices) -> list[str]:
    """In the order in which the guest finds the drives, after its root disk."""
    return [f"drive{number}" for number in range(devices.spare_drives)]


def fingerprint(*facts: str) -> str:
    return hashlib.sha256("\0".join(facts).encode()).hexdigest()[:16]
