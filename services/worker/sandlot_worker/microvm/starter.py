"""Starts machines, by a boot or from saved state, and keeps the list of all machines."""

import asyncio
import errno
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

import structlog
from msgspec.structs import replace
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt

from sandlot_guest.protocol import ANNOUNCE_PORT, HOST_ADDRESS
from sandlot_shared.domain.errors import Cause, Failed, RequestError
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import Devices, Platform
from sandlot_shared.protocol.wire import Source
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.microvm.guest_image import GuestImage
from sandlot_worker.microvm.guest_image.image import kernel_release
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.cgroups import Cgroup, Priority
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.layers.lineage import Ancestry, Inheritance
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.records import MachineFiles, MachineRecord
from sandlot_worker.microvm.resources import MachineResources
from sandlot_worker.microvm.vmm.interface import BOOT_DEVICES, SavedState, Vmm, VmmError
from sandlot_worker.microvm.vmm.kvm import host_cpu_name
from sandlot_worker.microvm.volumes.drive import VolumeSource

# A boot takes seconds, but on rare occasions hangs. So the first attempt has a short timeout.
BOOT_TIMEOUTS_S = (40, 120)
RESTORE_TIMEOUT_S = 60

_START_ERRORS = (OSError, HostError, VmmError, AgentDisconnected, RequestError, Failed)
_SHORTAGES = (Cause.HOST_DISK_FULL, Cause.HOST_OUT_OF_MEMORY)

T = TypeVar("T")

log = structlog.get_logger()


class Starter:
    def __init__(self, layout: Layout, vmm: Vmm, image: GuestImage, cgroups: Cgroup) -> None:
        self.layout = layout
        self.vmm = vmm
        self.image = image
        # By machine id. A machine is listed before its first file exists, and until its last is
        # erased.
        self.machines: dict[str, Machine] = {}
        self.cgroups = cgroups
        # The egress gateway's root. Every guest trusts it from the start, so that a policy can
        # begin to intercept TLS at any time.
        self.root_certificate = ""
        self.platform = Platform(
            compatibility=vmm.compatibility,
            vmm=vmm.name,
            vmm_version=vmm.version,
            accelerator=vmm.accelerator,
            architecture=image.architecture.name,
            cpu=host_cpu_name(),
            cpu_features=vmm.cpu_features,
            kernel=kernel_release(image),
            devices=BOOT_DEVICES,
        )
        self.cpus = len(os.sched_getaffinity(0))
        # A start's timeout begins once it has the semaphore, so a burst is slow but does not fail.
        # Restores have their own, since they would otherwise wait behind boots that take ten times
        # as long.
        self.boot_semaphore = asyncio.Semaphore(self.cpus)
        self.restore_semaphore = asyncio.Semaphore(2 * self.cpus)

    def new(
        self,
        size: Size,
        source: Source,
        base_digest: str | None = None,
        devices: Devices = BOOT_DEVICES,
    ) -> Machine:
        """Creates a machine without any resources. Boot or restore it inside `starting`."""
        files = MachineFiles(self.layout, secrets.token_hex(8))
        record = self.new_record(files, size, source, base_digest)
        platform = replace(self.platform, devices=devices)
        return self.track(MachineResources(files, replace(record, platform=platform)))

    def new_record(
        self, files: MachineFiles, size: Size, source: Source, base_digest: str | None
    ) -> MachineRecord:
        cgroup = self.cgroups.child(f"sandlot-{files.id}")
        return MachineRecord(
            size=size, source=source, platform=self.platform, cgroup=cgroup, base_digest=base_digest
        )

    def track(self, resources: MachineResources) -> Machine:
        machine = self.machines[resources.files.id] = Machine(resources, self._forget)
        return machine

    def inheritance_from(self, layer_id: str) -> Inheritance:
        """For a machine that boots the root disk in this public layer."""
        ancestry = Ancestry(parent=layer_id, public=(layer_id,), kernel=self.platform.kernel)
        return Inheritance(ancestry, [self.layout.images / layer_id])

    async def boot(self, machine: Machine) -> None:
        """Boots the guest image's own root disk."""
        await self.boot_disk(machine, self.image.rootfs, self.inheritance_from(self.image.digest))

    async def boot_new(self, size: Size, disk: Path, inheritance: Inheritance) -> Machine:
        """Boots an unclaimed machine, twice if it stalls. The caller holds `boot_semaphore`."""

        async def attempt(timeout_s: float) -> Machine:
            machine = self.new(size, "boot")
            async with starting(machine, timeout_s):
                await self.boot_disk(machine, disk, inheritance)
            return machine

        return await retry_if_stalled(attempt)

    async def boot_disk(
        self,
        machine: Machine,
        disk: Path,
        inheritance: Inheritance,
        *,
        priority: Priority = Priority.NORMAL,
    ) -> None:
        """Boots a reflink of `disk`, and waits until the agent announces itself."""
        await self._start_paused(machine, self.image, disk, inheritance, priority)
        with machine.resources.new_socket() as listener:
            listener.bind((HOST_ADDRESS, ANNOUNCE_PORT))
            listener.listen()
            announced = asyncio.Event()
            loop = asyncio.get_running_loop()
            loop.add_reader(listener.fileno(), announced.set)
            machine.ended.add_done_callback(lambda _: announced.set())
            try:
                await machine.set_paused(False)
                await announced.wait()
            finally:
                loop.remove_reader(listener.fileno())
            if machine.ended.done():
                raise VmmError("the VM ended before its agent started")
            listener.accept()[0].close()
        await self._install_root_certificate(machine)

    async def restore(
        self,
        machine: Machine,
        state: SavedState,
        disk: Path,
        inheritance: Inheritance,
        *,
        priority: Priority = Priority.NORMAL,
        has_processes: bool = False,
        mounted: Sequence[VolumeSource] = (),
    ) -> None:
        """Loads saved memory and device state, and resumes the VM."""
        await self._start_paused(machine, state, disk, inheritance, priority, mounted)
        if has_processes:
            # The restored processes run at once, and may reconnect before the gateway knows this
            # VM.
            machine.resources.network.queue_egress()
        await machine.set_paused(False)
        await machine.agent.drop_stale_connections()
        await self._install_root_certificate(machine)

    async def _install_root_certificate(self, machine: Machine) -> None:
        if self.root_certificate:
            await machine.agent.trust(self.root_certificate)

    async def _start_paused(
        self,
        machine: Machine,
        origin: GuestImage | SavedState,
        disk: Path,
        inheritance: Inheritance,
        priority: Priority,
        mounted: Sequence[VolumeSource] = (),
    ) -> None:
        process = await in_thread(
            machine.resources.make,
            self.vmm,
            origin,
            disk,
            inheritance,
            priority=priority,
            mounted=mounted,
        )
        machine.take_control(await self.vmm.start(machine.resources.for_vmm, process, origin))

    def _forget(self, machine: Machine) -> None:
        self.machines.pop(machine.resources.files.id, None)


@asynccontextmanager
async def starting(machine: Machine, timeout_s: float) -> AsyncIterator[None]:
    """Limits the block's time, and destroys the machine unless the block succeeds.

    Every expected error becomes `Failed`, with the VMM's log and the guest's console in its
    message.
    """
    try:
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except _START_ERRORS as error:
            why = str(error) or f"it was not ready within {timeout_s:g} s"
            is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
            cause = Cause.HOST_DISK_FULL if is_full else Cause.START_FAILED
            if machine.ended.done():
                why = machine.ended.result().message
                if machine.ended.result().cause in _SHORTAGES:
                    cause = machine.ended.result().cause
            message = f"the VM did not start: {why}\n{await machine.diagnostics()}".strip()
            raise Failed(cause, message) from error
    except BaseException:
        await machine.destroy()
        raise


async def retry_if_stalled(boot: Callable[[float], Awaitable[T]]) -> T:
    """Calls `boot` with a timeout, and once more with a longer one if that ran out."""
    timeouts_s = iter(BOOT_TIMEOUTS_S)

    async def attempt() -> T:
        return await boot(next(timeouts_s))

    retrying = AsyncRetrying(
        retry=retry_if_exception(
            lambda error: isinstance(error, Failed) and isinstance(error.__cause__, TimeoutError)
        ),
        stop=stop_after_attempt(len(BOOT_TIMEOUTS_S)),
        before_sleep=lambda _: log.warning("a boot stalled, and is tried again"),
        reraise=True,
    )
    return await retrying(attempt)


@asynccontextmanager
async def normal_priority_after(machine: Machine, seconds: float) -> AsyncIterator[None]:
    """Sets normal priority after `seconds`, since a busy host could starve a background VM."""

    def level() -> None:
        with suppress(FileNotFoundError):
            machine.resources.set_priority(Priority.NORMAL)

    timer = asyncio.get_running_loop().call_later(seconds, level)
    try:
        yield
    finally:
        timer.cancel()
