"""Starts machines, by boot or from saved state, and knows which ones this process holds."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

import structlog
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt

from sandlot_guest.protocol import ANNOUNCE_PORT, HOST_ADDRESS
from sandlot_shared.errors import Cause, Failed, Refusal
from sandlot_shared.layers import Platform
from sandlot_shared.sizes import Size
from sandlot_shared.wire import Source
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.guest_image import GuestImage
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.host.cgroups import Cgroup, Priority
from sandlot_worker.host.programs import HostError
from sandlot_worker.machines.images import kernel_release
from sandlot_worker.machines.layout import Layout
from sandlot_worker.machines.lineage import Ancestry, Inheritance
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.parts import Parts
from sandlot_worker.machines.records import MachineFiles, Record
from sandlot_worker.vmm.interface import SavedState, Vmm, VmmError
from sandlot_worker.vmm.kvm import host_cpu_name

# A boot takes seconds. Rarely one stalls for good, so the first try is not waited out.
BOOT_TIMEOUTS_S = (40, 120)
RESTORE_TIMEOUT_S = 60

_START_ERRORS = (OSError, HostError, VmmError, AgentDisconnected, Refusal, Failed)

T = TypeVar("T")

log = structlog.get_logger()


class Starter:
    def __init__(self, layout: Layout, vmm: Vmm, image: GuestImage, cgroups: Cgroup) -> None:
        self.layout = layout
        self.vmm = vmm
        self.image = image
        # By machine id, from before a machine's first file until after its last.
        self.machines: dict[str, Machine] = {}
        self.cgroups = cgroups
        # Each guest trusts it from its start, so that a policy can change at any time.
        self.root_certificate = ""
        self.platform = Platform(
            compatibility=vmm.compatibility,
            vmm=vmm.name,
            vmm_version=vmm.version,
            accelerator=vmm.accelerator,
            architecture=image.architecture.name,
            cpu=host_cpu_name(),
            kernel=kernel_release(image),
        )
        self.cpus = len(os.sched_getaffinity(0))
        # A start's deadline runs only once it has a turn, so a burst is slow but does not fail.
        # Restores have turns of their own: they would wait ten times their length behind a boot.
        self.boot_turns = asyncio.Semaphore(self.cpus)
        self.restore_turns = asyncio.Semaphore(2 * self.cpus)

    def new(self, size: Size, source: Source, base_digest: str | None = None) -> Machine:
        """A machine that holds nothing yet. Go on inside `starting`."""
        files = MachineFiles(self.layout, secrets.token_hex(8))
        return self.hold(Parts(files, self.new_record(files, size, source, base_digest)))

    def new_record(
        self, files: MachineFiles, size: Size, source: Source, base_digest: str | None
    ) -> Record:
        cgroup = self.cgroups.child(f"sandlot-{files.id}")
        return Record(
            size=size, source=source, platform=self.platform, cgroup=cgroup, base_digest=base_digest
        )

    def hold(self, parts: Parts) -> Machine:
        machine = self.machines[parts.files.id] = Machine(parts, self._forget)
        return machine

    async def boot(
        self, machine: Machine, disk: Path | None = None, *, priority: Priority = Priority.NORMAL
    ) -> None:
        """The base template, or a `disk` that was made from it."""
        digest = self.image.digest
        ancestry = Ancestry(parent=digest, public=(digest,), kernel=self.platform.kernel)
        inheritance = Inheritance(ancestry, [self.layout.images / digest])
        await self.boot_disk(machine, disk or self.image.rootfs, inheritance, priority=priority)

    async def boot_disk(
        self,
        machine: Machine,
        disk: Path,
        inheritance: Inheritance,
        *,
        priority: Priority = Priority.NORMAL,
    ) -> None:
        await self._start_paused(machine, self.image, disk, inheritance, priority)
        with machine.parts.new_socket() as listener:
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
        await self._have_trust(machine)

    async def restore(
        self,
        machine: Machine,
        state: SavedState,
        disk: Path,
        inheritance: Inheritance,
        *,
        priority: Priority = Priority.NORMAL,
        has_processes: bool = False,
    ) -> None:
        await self._start_paused(machine, state, disk, inheritance, priority)
        if has_processes:
            # Its processes run from the first moment, and their old connections are gone.
            machine.parts.cell.network.hold_egress()
        await machine.set_paused(False)
        await machine.agent.drop_stale_connections()
        await self._have_trust(machine)

    async def _have_trust(self, machine: Machine) -> None:
        if self.root_certificate:
            await machine.agent.trust(self.root_certificate)

    async def _start_paused(
        self,
        machine: Machine,
        origin: GuestImage | SavedState,
        disk: Path,
        inheritance: Inheritance,
        priority: Priority,
    ) -> None:
        process = await in_thread(
            machine.parts.make, self.vmm, origin, disk, inheritance, priority=priority
        )
        machine.take_control(await self.vmm.start(machine.parts.cell, process, origin))

    def _forget(self, machine: Machine) -> None:
        self.machines.pop(machine.parts.files.id, None)


@asynccontextmanager
async def starting(machine: Machine, timeout_s: float) -> AsyncIterator[None]:
    """Bounds the block, and destroys the machine unless the block succeeds.

    Every expected error becomes `Failed`, with what the VMM and the guest said last.
    """
    try:
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except _START_ERRORS as error:
            why = str(error) or f"it was not ready within {timeout_s:g} s"
            if machine.ended.done():
                why = machine.ended.result().message
            message = f"the VM did not start: {why}\n{await machine.last_words()}".strip()
            raise Failed(Cause.START_FAILED, message) from error
    except BaseException:
        await machine.destroy()
        raise


async def again_if_stalled(boot: Callable[[float], Awaitable[T]]) -> T:
    """Call `boot` with a timeout, and once more with a longer one if that ran out."""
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
async def patient_for(machine: Machine, seconds: float) -> AsyncIterator[None]:
    """Normal priority after a time: a busy host would starve a background machine for ever."""

    def level() -> None:
        with suppress(FileNotFoundError):
            machine.parts.set_priority(Priority.NORMAL)

    timer = asyncio.get_running_loop().call_later(seconds, level)
    try:
        yield
    finally:
        timer.cancel()
