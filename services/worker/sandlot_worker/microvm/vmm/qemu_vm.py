"""The QEMU adapter: controls a running VM."""

import asyncio
import base64
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from sandlot_shared.protocol.layers import DEVICE_STATE_FILE, MEMORY_FILE, Range
from sandlot_shared.runtime.files import data_chunks
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.files import copy_sparse
from sandlot_worker.microvm.host.pages import private_mapping, write_differences, written_pages
from sandlot_worker.microvm.vmm.interface import CONSOLE_BYTES, DiskError, VmmError, VmResources
from sandlot_worker.microvm.vmm.qmp import Qmp

SOCKET_FILE = "qmp.sock"
INCOMING_FILE = "incoming"
RAM_MEMFD = "guest-memory"
DEVICE_STATE_MEMFD = "device-state"
CONSOLE = "console"

_STOPPED_STATES = ("shutdown", "guest-panicked", "internal-error")
_REASON_CHARACTERS = 200


class QemuVm:
    saves_reported_pages = False

    def __init__(self, resources: VmResources) -> None:
        self.paused = True
        self._failed_request: DiskError | None = None
        self._resources = resources
        self._qmp = Qmp(self._on_event, self._on_close)
        self._changed = asyncio.Event()
        self._connected = True
        self._guest_stopped = False
        self._load_status: str | None = None
        self._console = b""

    @classmethod
    async def connect(cls, resources: VmResources, *, load: bool) -> Self:
        vm = cls(resources)
        try:
            await vm._qmp.connect(resources.folder / SOCKET_FILE)
            if load:
                await vm._load()
            else:
                status = await vm._qmp.execute("query-status")
                vm.paused = not status["running"]
                vm._guest_stopped |= status["status"] in _STOPPED_STATES
                # A disk error's event may have been sent while no worker was running.
                if vm.paused and (disk := await vm._disk_status()) != "ok":
                    vm._record_disk_error(disk == "nospace", "")
        except BaseException:
            vm.close()
            raise
        return vm

    @property
    def disk_error(self) -> DiskError | None:
        # QEMU sends the error's event just before it pauses.
        return self._failed_request if self.paused else None

    async def pause(self) -> None:
        await self._qmp.execute("stop")

    async def resume(self) -> None:
        await self._qmp.execute("cont")

    async def announce_size(self, drive: str, size_bytes: int) -> None:
        await self._qmp.execute("block_resize", device=drive, size=size_bytes)

    async def save(self, folder: Path, basis: Path | None) -> list[Range]:
        pid, state = self._find_memfd(DEVICE_STATE_MEMFD)
        # Despite its name, this needs no Xen. It saves everything but memory. With `live`, QEMU
        # would release the disk.
        await self._qmp.execute(
            "xen-save-devices-state", filename=f"/proc/self/fd/{state.name}", live=False
        )
        await in_thread(copy_sparse, state, folder / DEVICE_STATE_FILE)
        return await in_thread(self._save_memory, pid, folder / MEMORY_FILE, basis)

    async def wait_for_disk_error(self) -> DiskError:
        while True:
            await self._until(lambda: self.disk_error is not None)
            # Newer QEMUs delay a repeated event, so it may be about a request that has since
            # succeeded.
            if await self._disk_status() == "ok":
                self._failed_request = None
            if error := self.disk_error:
                return error

    async def wait_for_guest_stop(self) -> None:
        await self._until(lambda: self._guest_stopped)

    async def console_tail(self) -> str:
        # Reading empties QEMU's ring.
        encoded = await self._qmp.execute(
            "ringbuf-read", device=CONSOLE, size=CONSOLE_BYTES, format="base64"
        )
        self._console = (self._console + base64.b64decode(encoded))[-CONSOLE_BYTES:]
        return self._console.decode(errors="replace")

    def close(self) -> None:
        self._qmp.close()

    async def _load(self) -> None:
        await self._qmp.execute(
            "migrate-set-capabilities", capabilities=[{"capability": "events", "state": True}]
        )
        uri = (self._resources.folder / INCOMING_FILE).read_text()
        await self._qmp.execute("migrate-incoming", uri=uri)
        await self._until(lambda: self._load_status in ("completed", "failed"))
        if self._load_status == "failed":
            raise VmmError("QEMU could not load the device state")

    async def _disk_status(self) -> str:
        """`ok`, or else `nospace` or `failed` until the VM runs again."""
        statuses = (
            drive.get("io-status", "ok") for drive in await self._qmp.execute("query-block")
        )
        return next((status for status in statuses if status != "ok"), "ok")

    def _record_disk_error(self, out_of_space: bool, reason: str) -> None:
        reason = reason or os.strerror(errno.ENOSPC if out_of_space else errno.EIO)
        # If several requests fail, one that cannot be retried takes precedence.
        if self._failed_request is None or not out_of_space:
            self._failed_request = DiskError(out_of_space, f"a disk request failed: {reason}")
        self._changed.set()

    def _save_memory(self, pid: int, target: Path, basis: Path | None) -> list[Range]:
        size_bytes = self._resources.size.memory_mib * 1024**2
        if basis is None:
            with target.open("xb") as file:
                file.truncate(size_bytes)
        elif (address := private_mapping(pid, size_bytes)) is not None:
            return write_differences(written_pages(pid, address, size_bytes), target, basis)
        # A booted guest has its own memory file, with holes for the pages that it never touched.
        with self._find_memfd(RAM_MEMFD)[1].open("rb") as memory:
            return write_differences(data_chunks(memory.fileno()), target, basis)

    def _find_memfd(self, name: str) -> tuple[int, Path]:
        """QEMU's pid, and the path of a memory file that it holds open."""
        for pid in self._resources.cgroup.members():
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    if str(link.readlink()) == f"/memfd:{name} (deleted)":
                        return pid, link
        raise VmmError(f"QEMU holds no {name} of its own to save")

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if not self._connected:
                raise VmmError("QEMU is gone")
            self._changed.clear()
            await self._changed.wait()

    def _on_event(self, event: str, data: dict[str, Any]) -> None:
        match event:
            case "STOP":
                self.paused = True
                self._changed.set()
            case "RESUME":
                self.paused, self._failed_request = False, None
            case "BLOCK_IO_ERROR" if data.get("action") == "stop":
                reason = str(data.get("reason", ""))[:_REASON_CHARACTERS]
                self._record_disk_error(bool(data.get("nospace")), reason)
            case "SHUTDOWN" if data.get("guest"):
                self._guest_stopped = True
                self._changed.set()
            case "SHUTDOWN":
                # QEMU got SIGTERM. It is configured to stay after a shutdown, so it might linger
                # without a guest.
                self.close()
            case "MIGRATION":
                self._load_status = data.get("status")
                self._changed.set()

    def _on_close(self) -> None:
        self._connected = False
        self._changed.set()
