"""One VM, from its first file to its last."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from sandlot_shared.background import abandon
from sandlot_shared.errors import Cause, Failed, Refusal
from sandlot_worker.agent import AgentClient, AgentDisconnected
from sandlot_worker.host.blocking import in_thread, uninterrupted
from sandlot_worker.host.processes import Process
from sandlot_worker.host.programs import HostError
from sandlot_worker.machines.parts import Parts
from sandlot_worker.vmm.interface import Vm, VmmError

_CONTROL_TIMEOUT_S = 30
_LAST_WORDS_TIMEOUT_S = 2
_CONSOLE_CHARACTERS = 2000
_TOLERATED_CLOCK_LAG_S = 0.05

log = structlog.get_logger()


class Machine:
    """`ended` resolves once the VMM is gone and all but the disk has been freed."""

    def __init__(self, parts: Parts, on_destroyed: Callable[["Machine"], None]) -> None:
        self.parts = parts
        self.size = parts.record.size
        self.source = parts.record.source
        self.platform = parts.record.platform
        self.agent = AgentClient(parts.new_socket)
        self.ended: asyncio.Future[Failed] = asyncio.get_running_loop().create_future()
        # Both are empty until a sandbox claims the machine.
        self.sandbox_id = ""
        self.instance = ""
        # Held by whoever needs the VM to stay paused, or running.
        self.control = asyncio.Lock()
        # Held by whoever reads or changes the machine's parents. Taken before `control`.
        self.lineage_lock = asyncio.Lock()
        self._on_destroyed = on_destroyed
        self._vm: Vm | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._destruction: asyncio.Task[None] | None = None
        self._deadlines_suspended = False
        self._console_tail = ""

    @property
    def pid(self) -> int:
        return self.parts.pid

    @property
    def paused(self) -> bool:
        return self._vm is not None and self._vm.paused

    @property
    def vm(self) -> Vm:
        if self._vm is None:
            raise VmmError("the VM has ended")
        return self._vm

    def claim(self, sandbox_id: str, instance: str) -> None:
        self.parts.files.claim(sandbox_id, instance)
        self.sandbox_id, self.instance = sandbox_id, instance

    def take_control(self, vm: Vm) -> None:
        assert self.parts.process is not None
        self._vm = vm
        self._match_deadlines()
        self._watcher = asyncio.create_task(self._watch(vm, self.parts.process))

    async def pause(self) -> None:
        async with self.control:
            await self.set_paused(True)

    async def resume(self) -> None:
        """If the guest then does not answer, this raises, and `paused` is false all the same."""
        async with self.control:
            try:
                await self.run_and_prepare(None)
            except (AgentDisconnected, Refusal) as error:
                message = f"the VM runs, but its agent does not answer: {error}"
                raise Failed(Cause.GUEST_UNRESPONSIVE, message) from error

    async def run_and_prepare(self, hostname: str | None) -> None:
        """The request is on its way to the guest while the VMM starts the CPUs.

        It does not reseed: a clone has randomness of its own before it enters a pool.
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
        # The time in the request aged while the CPUs stood still.
        if lag_s > _TOLERATED_CLOCK_LAG_S:
            await self.agent.prepare(None)

    async def set_paused(self, paused: bool) -> None:
        """Stop or start the CPUs, without a word to the guest."""
        # A request that was given up would take effect later, behind the next one's back.
        await uninterrupted(self._set_paused(paused))

    async def destroy(self) -> None:
        attempt = self._destruction
        if attempt is None or (attempt.done() and attempt.exception()):
            attempt = self._destruction = asyncio.create_task(self._destroy())
        await uninterrupted(attempt)

    async def end(self, why: Failed) -> None:
        """Free all but the disk."""
        self.agent.disconnect()
        if self._vm is not None:
            self._vm.close()
            self._vm = None
        try:
            await self.parts.free()
        finally:
            self.agent.disconnect()
            if not self.ended.done():
                self.ended.set_result(why)

    async def detach(self) -> None:
        """Let go of the VM and leave it running."""
        if self._destruction is not None:
            await asyncio.wait([self._destruction])
        await self._stop_watching()
        self.agent.disconnect()
        if self._vm is not None:
            self._vm.close()
        self.parts.close()

    async def last_words(self) -> str:
        """The ends of the VMM's own log and of the serial console."""
        return f"{self.parts.vmm_log()}\n{(await self._console())[-_CONSOLE_CHARACTERS:]}".strip()

    async def _set_paused(self, paused: bool) -> None:
        try:
            async with asyncio.timeout(_CONTROL_TIMEOUT_S):
                await (self.vm.pause() if paused else self.vm.resume())
        except TimeoutError:
            raise Failed(Cause.TIMED_OUT, "the VMM does not answer") from None
        except VmmError as error:
            # Most often the VM is ending, and how it ended is the better answer.
            await asyncio.wait([self.ended], timeout=_LAST_WORDS_TIMEOUT_S)
            if self.ended.done():
                raise Failed(self.ended.result().cause, self.ended.result().message) from error
            raise Failed(Cause.WORKER_ERROR, str(error)) from error
        finally:
            self._match_deadlines()

    def _match_deadlines(self) -> None:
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
            await in_thread(self.parts.files.erase)
        self._on_destroyed(self)

    async def _stop_watching(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])

    async def _watch(self, vm: Vm, process: Process) -> None:
        try:
            await vm.wait_for_guest_stop()
            why = await self._why_the_guest_stopped()
        except VmmError:
            # A VMM that has lost its channel is of no use, even if it lives.
            process.kill()
            await process.wait()
            why = self._why_the_vmm_exited(process)
        try:
            await uninterrupted(self.end(why))
        except (OSError, HostError):
            log.exception("could not free an ended machine", machine=self.parts.files.id)

    async def _why_the_guest_stopped(self) -> Failed:
        console = await self._console()
        if (start := console.rfind("Kernel panic")) >= 0:
            line = console[start:].splitlines()[0][:200]
            return Failed(Cause.GUEST_PANIC, f"the guest's kernel panicked: {line}")
        return Failed(Cause.GUEST_SHUTDOWN, "the guest powered off or rebooted")

    def _why_the_vmm_exited(self, process: Process) -> Failed:
        if self.parts.record.cgroup.out_of_memory_kills():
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
            async with asyncio.timeout(_LAST_WORDS_TIMEOUT_S):
                self._console_tail = _printable(await self.vm.console_tail())
        return self._console_tail


def _printable(text: str) -> str:
    """The guest wrote it, and it ends up in logs, terminals and the database."""
    return "".join(letter for letter in text if letter == "\n" or letter.isprintable())
