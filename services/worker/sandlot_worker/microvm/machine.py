"""`Machine`: one VM, from the creation of its files until they are erased."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import structlog

from sandlot_shared.domain.errors import Cause, Failed, RequestError
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import Range
from sandlot_shared.runtime.background import abandon
from sandlot_worker.agent import AgentClient, AgentDisconnected
from sandlot_worker.microvm.host import processes
from sandlot_worker.microvm.host.blocking import in_thread, uninterrupted
from sandlot_worker.microvm.host.pages import faulted_bytes, own_memory_bytes
from sandlot_worker.microvm.host.processes import Process
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.resources import MachineResources
from sandlot_worker.microvm.vmm.interface import ROOT_DRIVE, DiskFailed, Vm, VmmError

_CONTROL_TIMEOUT_S = 30
_DIAGNOSTICS_TIMEOUT_S = 2
_CONSOLE_CHARACTERS = 2000
_TOLERATED_CLOCK_LAG_S = 0.05

log = structlog.get_logger()


class Machine:
    """Controls one VM, and watches for its end.

    A machine belongs to no sandbox until it is claimed. When it ends, its VMM is gone and
    everything but its disk is freed, and `ended` resolves to the reason. `destroy` also erases the
    disk.
    """

    def __init__(
        self, resources: MachineResources, on_destroyed: Callable[["Machine"], None]
    ) -> None:
        self.resources = resources
        self.source = resources.record.source
        self.platform = resources.record.platform
        self.agent = AgentClient(resources.new_socket)
        self.ended: asyncio.Future[Failed] = asyncio.get_running_loop().create_future()
        # Both are empty until a sandbox claims the machine.
        self.sandbox_id = ""
        self.instance = ""
        # Taken by whoever needs the VM to stay paused, or to stay running.
        self.control = asyncio.Lock()
        # Taken to read or change the machine's parent layers. Take it before `control`.
        self.lineage_lock = asyncio.Lock()
        # Why the worker paused the VM for lack of disk or memory. Only a wake of its sandbox clears
        # this.
        self.held: Failure | None = None
        # Set by the sandbox that claims the machine, which may be long after the machine was
        # started.
        self.on_held: Callable[[], None] | None = None
        # Why the worker killed the VMM. Set at the kill, before `ended` resolves.
        self.killed_for: Failed | None = None
        self.written_at_last_save = 0
        self._on_destroyed = on_destroyed
        self._vm: Vm | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._destruction: asyncio.Task[None] | None = None
        self._deadlines_suspended = False
        self._console_tail = ""
        self._saved_bytes = 0
        self._written_before_save: int | None = None
        self._was_resumed = asyncio.Event()

    @property
    def size(self) -> Size:
        return self.resources.record.size

    @property
    def pid(self) -> int:
        return self.resources.pid

    @property
    def paused(self) -> bool:
        return self._vm is not None and self._vm.paused

    @property
    def has_vm(self) -> bool:
        return self._vm is not None and self.killed_for is None

    @property
    def vm(self) -> Vm:
        if self._vm is None:
            raise VmmError("the VM has ended")
        return self._vm

    def cpu_s(self) -> float:
        return processes.cpu_s(self.pid) if self._vm else 0

    def max_capture_bytes(self) -> int:
        """An upper bound on the memory that a capture would write."""
        most_bytes = own_memory_bytes(self.pid)
        if self._vm and self._vm.saves_reported_pages:
            most_bytes = max(most_bytes, faulted_bytes(self.pid))
        return min(most_bytes, self.size.memory_mib * 1024**2)

    def written_bytes(self) -> int:
        """What the guest has written to its disk. The VMM's writes for captures are left out."""
        if self._written_before_save is not None:
            return self._written_before_save
        return processes.written_bytes(self.pid) - self._saved_bytes if self._vm else 0

    def claim(self, sandbox_id: str, instance: str) -> None:
        """Gives the machine to a sandbox. From now on, a restarted worker adopts it."""
        self.resources.files.claim(sandbox_id, instance)
        self.sandbox_id, self.instance = sandbox_id, instance

    def take_control(self, vm: Vm) -> None:
        assert self.resources.process is not None
        self._vm = vm
        self._sync_deadlines()
        self._watcher = asyncio.create_task(self._watch(vm, self.resources.process))

    async def pause(self) -> None:
        async with self.control:
            await self.set_paused(True)

    async def resume(self) -> None:
        """Resumes the VM, unless it is held, and sets the guest's clock.

        Raises if the agent does not answer. The VM is running even then.
        """
        async with self.control:
            if self.held:
                return
            try:
                await self.run_and_prepare(None)
            except (AgentDisconnected, RequestError) as error:
                if self.held:
                    return
                message = f"the VM runs, but its agent does not answer: {error}"
                raise Failed(Cause.GUEST_UNRESPONSIVE, message) from error

    async def run_and_prepare(self, hostname: str | None) -> None:
        """Resumes the CPUs and sends the agent's `prepare` at the same time, to save a round trip.

        It does not reseed the guest, since a clone is reseeded before it enters a pool.
        """
        asked_at = time.monotonic()
        running = asyncio.create_task(self._set_paused(False))
        prepared = asyncio.create_task(self.agent.prepare(hostname, reseed=False))
        try:
            await uninterrupted(running)
            lag_s = time.monotonic() - asked_at
            await prepared
        finally:
            abandon(prepared)
        # If the CPUs were slow to start, the time in the request was already old. Set the clock
        # again.
        if lag_s > _TOLERATED_CLOCK_LAG_S and not self.held:
            await self.agent.prepare(None)

    async def set_paused(self, paused: bool) -> None:
        """Stops or starts the CPUs, without telling the guest."""
        # If the request were canceled, the VMM could still carry it out later, and undo the next
        # one.
        await uninterrupted(self._set_paused(paused))

    async def save(self, folder: Path, basis: Path | None) -> list[Range]:
        before = self._written_before_save = self.written_at_last_save = self.written_bytes()
        try:
            return await self.vm.save(folder, basis)
        finally:
            self._written_before_save = None
            self._saved_bytes += self.written_bytes() - before

    async def hold(self, why: Failure) -> None:
        """Pauses the VM because the host is short of disk or memory.

        An unclaimed VM, such as one that is starting or building, is killed instead.
        """
        log.warning("holding a VM", sandbox_id=self.sandbox_id, why=why.message)
        if not self.sandbox_id:
            self._kill(Failed(why.cause, f"the VM was ended: {why.message}"))
            return
        self.held = why
        try:
            # Do not take `control`, since its holder may be waiting for an answer from this guest.
            await self.set_paused(True)
        except Failed as failure:
            log.warning("could not hold a VM", sandbox_id=self.sandbox_id, why=failure.message)
        # Break off calls in flight, which would otherwise wait for a wake that may never come.
        self.agent.disconnect()
        if self.on_held:
            self.on_held()

    async def grow_disk(self, disk_mib: int) -> None:
        """Grows a running guest's disk and its file system. Safe to repeat. Raises `Failed`."""
        try:
            # A file cannot be made smaller again, so first see that the agent knows this request.
            await self.agent.grow_disk(self.size.disk_mib * 1024**2)
            await in_thread(self.resources.grow_disk, disk_mib)
            async with asyncio.timeout(_CONTROL_TIMEOUT_S):
                await self.vm.announce_size(ROOT_DRIVE, self.resources.files.disk.stat().st_size)
            await self.agent.grow_disk(disk_mib * 1024**2)
            self.resources.record_disk_size(disk_mib)
        except (AgentDisconnected, RequestError) as error:
            raise Failed(Cause.GUEST_UNRESPONSIVE, f"the disk did not grow: {error}") from error
        except (OSError, VmmError) as error:
            raise Failed(Cause.WORKER_ERROR, f"the disk did not grow: {error!r}") from error

    def check_writes(self) -> Failed | None:
        """Ends the VM if the host has dropped a write that the guest was told had succeeded."""
        try:
            self.resources.check_writeback()
        except OSError as error:
            self.fail_on_lost_write(str(error.strerror))
            return self.killed_for
        return None

    def fail_on_lost_write(self, why: str) -> None:
        self._kill(_lost_write(why))

    async def destroy(self) -> None:
        """Ends the VM and erases its files. Safe to call again, also after a failure."""
        attempt = self._destruction
        if attempt is None or (attempt.done() and attempt.exception()):
            attempt = self._destruction = asyncio.create_task(self._destroy())
        await uninterrupted(attempt)

    async def end(self, why: Failed) -> None:
        """Ends the VM, and frees everything but its disk."""
        self.agent.disconnect()
        if self._vm is not None:
            self._vm.close()
            self._vm = None
        try:
            await self.resources.free()
        finally:
            self.agent.disconnect()
            if not self.ended.done():
                self.ended.set_result(why)

    async def detach(self) -> None:
        """Closes this process's handles, and leaves the VM running for the next worker."""
        if self._destruction is not None:
            await asyncio.wait([self._destruction])
        await self._stop_watching()
        self.agent.disconnect()
        if self._vm is not None:
            self._vm.close()
        self.resources.close()

    async def diagnostics(self) -> str:
        """The VMM's log and the end of the serial console, for an error message."""
        return (
            f"{self.resources.vmm_log()}\n{(await self._console())[-_CONSOLE_CHARACTERS:]}".strip()
        )

    def _kill(self, why: Failed) -> None:
        if self.has_vm and self.resources.process:
            self.killed_for = why
            self.resources.process.kill()

    async def _set_paused(self, paused: bool) -> None:
        try:
            async with asyncio.timeout(_CONTROL_TIMEOUT_S):
                await (self.vm.pause() if paused else self.vm.resume())
        except TimeoutError:
            raise Failed(Cause.TIMED_OUT, "the VMM does not answer") from None
        except VmmError as error:
            # Usually the VM is ending, and the reason for that is the more useful error.
            await asyncio.wait([self.ended], timeout=_DIAGNOSTICS_TIMEOUT_S)
            if self.ended.done():
                raise Failed(self.ended.result().cause, self.ended.result().message) from error
            raise Failed(Cause.WORKER_ERROR, str(error)) from error
        finally:
            self._sync_deadlines()
            if not paused:
                self._was_resumed.set()

    def _sync_deadlines(self) -> None:
        """Stops the agent client's timeouts while the VM is paused."""
        if self.paused != self._deadlines_suspended:
            self._deadlines_suspended = self.paused
            if self.paused:
                self.agent.suspend_deadlines()
            else:
                self.agent.resume_deadlines()

    async def _destroy(self) -> None:
        await self._stop_watching()
        await self.end(Failed(Cause.CANCELED, "the machine was destroyed"))
        async with self.lineage_lock:
            await in_thread(self.resources.files.erase)
        self._on_destroyed(self)

    async def _stop_watching(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])

    async def _watch(self, vm: Vm, process: Process) -> None:
        disk_watcher = asyncio.create_task(self._watch_disk(vm))
        try:
            await vm.wait_for_guest_stop()
            why = await self._guest_stop_reason()
        except DiskFailed as failure:
            why = _lost_write(failure.error.message)
        except VmmError:
            # Without its control channel the VMM is useless, so kill it if it is still alive.
            process.kill()
            await process.wait()
            why = self._vmm_exit_reason(process)
        finally:
            abandon(disk_watcher)
        try:
            await uninterrupted(self.end(why))
        except (OSError, HostError):
            log.exception("could not free an ended machine", machine=self.resources.files.id)

    async def _watch_disk(self, vm: Vm) -> None:
        """Holds the VM when a write finds no space, and ends it on any other disk error.

        The VMM has paused the guest before it could see the error. A wake repeats the write.
        """
        while (error := await vm.wait_for_disk_error()).out_of_space:
            self._was_resumed.clear()
            await self.hold(
                Failure(Cause.HOST_DISK_FULL, "its worker's disk had no room for a write")
            )
            await self._was_resumed.wait()
        self.fail_on_lost_write(error.message)

    async def _guest_stop_reason(self) -> Failed:
        console = await self._console()
        if (start := console.rfind("Kernel panic")) >= 0:
            line = console[start:].splitlines()[0][:200]
            return Failed(Cause.GUEST_PANIC, f"the guest's kernel panicked: {line}")
        return Failed(Cause.GUEST_SHUTDOWN, "the guest powered off or rebooted")

    def _vmm_exit_reason(self, process: Process) -> Failed:
        if self.killed_for:
            return self.killed_for
        if self.resources.record.cgroup.out_of_memory_kills():
            return Failed(Cause.HOST_OUT_OF_MEMORY, "the host killed the VMM for lack of memory")
        status = process.exit_status
        if status is None:
            how = "ended"
        elif status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        else:
            how = f"exited with status {status}"
        return Failed(Cause.VMM_EXITED, f"the VMM {how}")

    async def _console(self) -> str:
        with suppress(VmmError, TimeoutError):
            async with asyncio.timeout(_DIAGNOSTICS_TIMEOUT_S):
                self._console_tail = _printable(await self.vm.console_tail())
        return self._console_tail


def _lost_write(why: str) -> Failed:
    return Failed(Cause.HOST_DISK_FULL, f"the VM was ended, as its worker's disk failed it: {why}")


def _printable(text: str) -> str:
    """Removes control characters. The guest's text ends up in logs, terminals and the database."""
    return "".join(letter for letter in text if letter == "\n" or letter.isprintable())
