"""The Firecracker adapter: how a running VM is controlled."""

import asyncio
import errno
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from sandlot_shared.files import data_chunks, reflink
from sandlot_shared.layers import DEVICE_STATE_FILE, MEMORY_FILE, Range
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.host.extents import changed_ranges, coalesced
from sandlot_worker.host.processes import Process
from sandlot_worker.vmm import firecracker_api
from sandlot_worker.vmm.console_pipe import ConsolePipe
from sandlot_worker.vmm.firecracker_requests import (
    DESCRIBE,
    PAUSE,
    RESUME,
    SAVE_ALL,
    SAVE_CHANGES,
    Request,
)
from sandlot_worker.vmm.interface import Cell, VmmError

CONSOLE_FILE = "console"
SAVED_STATE_FILE = "saved-state"
# Firecracker may still be saving, and answers nothing meanwhile. The VM is paused.
_SAVING_FILE = "saving"
# A save failed or went unseen, and Firecracker may have forgotten which pages are dirty.
_IN_DOUBT_FILE = "in-doubt"

_MAX_STATE_BYTES = 16 * 1024**2
_SOCKET_POLL_S = 0.002
# On x86-64 a guest has no way to power off. It halts, and Firecracker stays.
_HALTED = re.compile(rb"\] reboot: (Power down|System halted)")
# Firecracker then exits with 0, which a worker that adopted it cannot see.
_RESET = re.compile(rb"\] (reboot: Restarting system|sysrq: Resetting|Kernel panic - )")


class FirecrackerVm:
    def __init__(self, cell: Cell, process: Process) -> None:
        self.paused = True
        self._cell = cell
        self._process = process
        self._changed = asyncio.Event()
        try:
            self._console = ConsolePipe(cell.folder / CONSOLE_FILE, self._changed.set)
        except OSError as error:
            raise VmmError(f"cannot open Firecracker's console: {error}") from error
        self._exit = asyncio.create_task(process.wait())
        self._exit.add_done_callback(lambda _: self._changed.set())

    @classmethod
    async def connect(cls, cell: Cell, process: Process, set_up: Sequence[Request] = ()) -> Self:
        vm = cls(cell, process)
        try:
            if not (cell.folder / _SAVING_FILE).exists():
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

    async def save(self, folder: Path, basis: Path | None) -> list[Range]:
        self._doubt_unfinished_save()
        saving, in_doubt = self._cell.folder / _SAVING_FILE, self._cell.folder / _IN_DOUBT_FILE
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

    async def wait_for_guest_stop(self) -> None:
        while not _HALTED.search(tail := self._console.tail()):
            if self._exit.done():
                status = self._process.exit_status
                if status == 0 or (status is None and _RESET.search(tail)):
                    return
                raise VmmError("Firecracker is gone")
            self._changed.clear()
            await self._changed.wait()

    async def console_tail(self) -> str:
        return self._console.tail().decode(errors="replace")

    def close(self) -> None:
        self._exit.cancel()
        self._console.close()

    async def _state_once_listening(self) -> str:
        while not self._exit.done():
            try:
                return (await self._send(DESCRIBE)).state
            except firecracker_api.NotListening:
                await asyncio.sleep(_SOCKET_POLL_S)
        raise VmmError("Firecracker is gone")

    async def _set_paused(self, paused: bool) -> None:
        if not paused:
            # Once this is answered, no save is under way.
            if (self._cell.folder / _SAVING_FILE).exists():
                await self._send(PAUSE)
            self._doubt_unfinished_save()
        await self._send(PAUSE if paused else RESUME)
        self.paused = paused

    def _doubt_unfinished_save(self) -> None:
        with suppress(FileNotFoundError):
            (self._cell.folder / _SAVING_FILE).rename(self._cell.folder / _IN_DOUBT_FILE)

    async def _send(self, request: Request) -> firecracker_api.Answer:
        # Its pid may be another process's by now.
        if self._exit.done():
            raise VmmError("Firecracker is gone")
        return await firecracker_api.send(self._process.pid, request)

    def _copy_saved(self, folder: Path, basis: Path | None) -> list[Range]:
        """The cell's memory file is whole after each save, whatever became of earlier ones.

        It began as a reflink of what the VM was restored from, and every layer is a reflink of
        it. So what differs from any basis is what no longer shares that basis's extents.
        """
        with (self._cell.folder / SAVED_STATE_FILE).open("rb") as state:
            (folder / DEVICE_STATE_FILE).write_bytes(state.read(_MAX_STATE_BYTES))
        memory = folder / MEMORY_FILE
        memory.unlink(missing_ok=True)
        reflink(self._cell.saved_memory, memory)
        if memory.stat().st_size != self._cell.size.memory_mib * 1024**2:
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
