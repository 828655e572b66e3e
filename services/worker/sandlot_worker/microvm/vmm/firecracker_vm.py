"""The Firecracker adapter: controls a running VM."""

import asyncio
import errno
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from sandlot_shared.protocol.layers import DEVICE_STATE_FILE, MEMORY_FILE, Range
from sandlot_shared.runtime.files import data_chunks, reflink
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.extents import changed_ranges, coalesced
from sandlot_worker.microvm.host.processes import Process
from sandlot_worker.microvm.vmm import firecracker_api
from sandlot_worker.microvm.vmm.disk_error_trap import DiskErrorTrap
from sandlot_worker.microvm.vmm.firecracker_requests import (
    DESCRIBE,
    PAUSE,
    RESUME,
    SAVE_ALL,
    SAVE_CHANGES,
    Request,
    to_reopen,
)
from sandlot_worker.microvm.vmm.interface import (
    CONSOLE_BYTES,
    MAX_DEVICE_STATE_BYTES,
    DiskError,
    DiskFailed,
    VmmError,
    VmResources,
)

CONSOLE_FILE = "console"
DISK_ERRORS_FILE = "disk-errors"
SAVED_STATE_FILE = "saved-state"
# Exists while a save may be running. The VM is then paused, and Firecracker answers no request.
_SAVING_FILE = "saving"
# Exists after a save failed or its result was missed. Firecracker may have forgotten which pages
# are dirty, so the next save writes all of them.
_IN_DOUBT_FILE = "in-doubt"

_SOCKET_POLL_S = 0.002
# On x86-64 a guest cannot power off. It halts, and Firecracker keeps running.
_HALTED = re.compile(rb"\] reboot: (Power down|System halted)")
# After these lines Firecracker exits with 0. A worker that adopted it cannot see that status, so it
# reads the console.
_RESET = re.compile(rb"\] (reboot: Restarting system|sysrq: Resetting|Kernel panic - )")
_PIPE_BYTES = 64 * 1024
# A serial port writes one byte at a time. Pause between reads, so that a flood does not wake the
# worker for each.
_REST_S = 0.05


class FirecrackerVm:
    # Always None, since Firecracker cannot pause on a failed request and retry it.
    disk_error: DiskError | None = None
    # They stay marked as dirty, and are written as zeros.
    saves_reported_pages = True

    def __init__(self, resources: VmResources, process: Process) -> None:
        self.paused = True
        self._resources = resources
        self._process = process
        self._changed = asyncio.Event()
        try:
            self._console = ConsolePipe(resources.folder / CONSOLE_FILE, self._changed.set)
        except OSError as error:
            raise VmmError(f"cannot open Firecracker's console: {error}") from error
        self._trap = DiskErrorTrap(resources.folder / DISK_ERRORS_FILE, process.kill)
        self._exit = asyncio.create_task(process.wait())
        self._exit.add_done_callback(lambda _: self._changed.set())

    @classmethod
    async def connect(
        cls, resources: VmResources, process: Process, set_up: Sequence[Request] = ()
    ) -> Self:
        vm = cls(resources, process)
        try:
            if not (vm._trap.error() or (resources.folder / _SAVING_FILE).exists()):
                vm.paused = await vm._state_once_listening() != "Running"
            for request in set_up:
                await vm._send(request)
            if set_up and not _has_seccomp(process.pid):
                raise VmmError("this build of Firecracker has no seccomp filter; use a release")
        except BaseException:
            vm.close()
            raise
        return vm

    async def pause(self) -> None:
        await asyncio.shield(self._set_paused(True))

    async def resume(self) -> None:
        await asyncio.shield(self._set_paused(False))

    async def announce_size(self, drive: str, size_bytes: int) -> None:
        await self._send(to_reopen(drive))

    async def save(self, folder: Path, basis: Path | None) -> list[Range]:
        self._mark_unfinished_save()
        saving, in_doubt = (
            self._resources.folder / _SAVING_FILE,
            self._resources.folder / _IN_DOUBT_FILE,
        )
        saving.touch()
        try:
            await self._send(SAVE_ALL if in_doubt.exists() else SAVE_CHANGES)
        except VmmError as error:
            for code in (errno.ENOSPC, errno.EDQUOT):
                if f"(os error {code})" in str(error):
                    raise OSError(code, os.strerror(code)) from error
            raise
        in_doubt.unlink(missing_ok=True)
        saving.unlink()
        return await in_thread(self._copy_saved, folder, basis)

    async def wait_for_disk_error(self) -> DiskError:
        await asyncio.wait([self._exit])
        raise self._why_gone()

    async def wait_for_guest_stop(self) -> None:
        while not _HALTED.search(tail := self._console.tail()):
            if self._exit.done():
                status = self._process.exit_status
                if status == 0 or (status is None and _RESET.search(tail)):
                    return
                raise self._why_gone()
            self._changed.clear()
            await self._changed.wait()

    async def console_tail(self) -> str:
        return self._console.tail().decode(errors="replace")

    def close(self) -> None:
        self._exit.cancel()
        self._console.close()
        self._trap.close()

    def _why_gone(self) -> VmmError:
        error = self._trap.error()
        return DiskFailed(error) if error else VmmError("Firecracker is gone")

    async def _state_once_listening(self) -> str:
        while not self._exit.done():
            try:
                return (await self._send(DESCRIBE)).state
            except firecracker_api.NotListening:
                await asyncio.sleep(_SOCKET_POLL_S)
        raise VmmError("Firecracker is gone")

    async def _set_paused(self, paused: bool) -> None:
        if not paused:
            # Firecracker answers this only after any running save has ended.
            if (self._resources.folder / _SAVING_FILE).exists():
                await self._send(PAUSE)
            self._mark_unfinished_save()
        await self._send(PAUSE if paused else RESUME)
        self.paused = paused

    def _mark_unfinished_save(self) -> None:
        with suppress(FileNotFoundError):
            (self._resources.folder / _SAVING_FILE).rename(self._resources.folder / _IN_DOUBT_FILE)

    async def _send(self, request: Request) -> firecracker_api.Answer:
        # Once the process has exited, its pid may belong to another.
        if self._exit.done():
            raise VmmError("Firecracker is gone")
        return await firecracker_api.send(self._process.pid, request)

    def _copy_saved(self, folder: Path, basis: Path | None) -> list[Range]:
        """Copies the saved state into `folder`, and returns where the memory differs from `basis`.

        The VM's memory file is complete after each save, whatever happened to earlier saves. It
        began as a reflink of the memory that the VM was restored from, and every layer is a reflink
        of it. So it differs from a basis exactly where they no longer share extents.
        """
        with (self._resources.folder / SAVED_STATE_FILE).open("rb") as state:
            (folder / DEVICE_STATE_FILE).write_bytes(state.read(MAX_DEVICE_STATE_BYTES))
        memory = folder / MEMORY_FILE
        memory.unlink(missing_ok=True)
        reflink(self._resources.saved_memory, memory)
        if memory.stat().st_size != self._resources.size.memory_mib * 1024**2:
            raise VmmError("Firecracker saved memory of another size than its guest's")
        if basis is not None:
            return changed_ranges(memory, basis)
        with memory.open("rb") as file:
            return coalesced((offset, len(data)) for offset, data in data_chunks(file.fileno()))


def _has_seccomp(pid: int) -> bool:
    """Whether any thread has a filter beyond those that it inherits from us."""

    def filters(task: Path) -> int:
        found = re.search(r"^Seccomp_filters:\s*(\d+)", (task / "status").read_text(), re.MULTILINE)
        return int(found[1]) if found else 0

    return max(map(filters, Path(f"/proc/{pid}/task").iterdir())) > filters(Path("/proc/self"))


class ConsolePipe:
    """Keeps the end of what a guest's serial port has written to a named pipe."""

    def __init__(self, path: Path, on_output: Callable[[], None]) -> None:
        self._on_output = on_output
        self._tail = b""
        # Open it for writing too, so that a read never sees the end of the file.
        self._fd: int | None = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._loop = asyncio.get_running_loop()
        self._listen()

    def tail(self) -> bytes:
        if self._fd is not None:
            with suppress(BlockingIOError):
                self._tail = (self._tail + os.read(self._fd, _PIPE_BYTES))[-CONSOLE_BYTES:]
                self._on_output()
        return self._tail

    def close(self) -> None:
        if self._fd is not None:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._fd = None

    def _listen(self) -> None:
        if self._fd is not None:
            self._loop.add_reader(self._fd, self._read_and_rest, self._fd)

    def _read_and_rest(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        self.tail()
        self._loop.call_later(_REST_S, self._listen)
