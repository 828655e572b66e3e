"""Lets `sandlot up` build the datastore and the first base snapshot while the services start."""

import asyncio
import fcntl
import os
import threading
from contextlib import suppress

import structlog

from sandlot_shared.domain.sizes import Size
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.host.blocking import uninterrupted
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.setup import prepare_datastore
from sandlot_worker.microvm.vm_host import VmHost

_POLL_S = 0.05

log = structlog.get_logger()


class Prebuild:
    """Locks the data folder from its construction until `run` returns. A worker waits for that."""

    def __init__(self, settings: HostSettings, root_certificate: str) -> None:
        self._settings = settings
        self._layout = Layout(settings)
        self._root_certificate = root_certificate
        self._is_canceled = threading.Event()
        self._folder_lock = _open_root(self._layout)
        fcntl.flock(self._folder_lock, fcntl.LOCK_EX)

    def run(self) -> None:
        """Blocking. A failure is only logged, since the worker repeats whatever is missing."""
        try:
            self._prepare_datastore()
            if not any((*self._layout.bases.iterdir(), *self._layout.machines.iterdir())):
                asyncio.run(self._build_base_unless_canceled())
        except Exception as error:
            log.warning("left the data folder for the worker to ready", why=repr(error))
        finally:
            os.close(self._folder_lock)

    def cancel(self) -> None:
        """Stops the build of the base snapshot. May be called from any thread."""
        self._is_canceled.set()

    def _prepare_datastore(self) -> None:
        lock_fd = self._layout.lock()
        try:
            prepare_datastore(self._settings, self._layout, lambda _: None)
        finally:
            os.close(lock_fd)

    async def _build_base_unless_canceled(self) -> None:
        building = asyncio.create_task(self._build_base())
        while not (building.done() or self._is_canceled.is_set()):
            await asyncio.wait([building], timeout=_POLL_S)
        building.cancel()
        with suppress(asyncio.CancelledError):
            await building

    async def _build_base(self) -> None:
        host = await VmHost.open(self._settings, log.info)
        try:
            host.set_root_certificate(self._root_certificate)
            await host.prepare_base(Size())
        finally:
            await uninterrupted(host.close())


async def wait_for_prebuild(settings: HostSettings) -> None:
    fd = _open_root(Layout(settings))
    try:
        if not _is_free(fd):
            log.info("waiting for the launcher to ready the data folder")
        while not _is_free(fd):
            await asyncio.sleep(_POLL_S)
    finally:
        os.close(fd)


def _is_free(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open_root(layout: Layout) -> int:
    layout.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.open(layout.root, os.O_RDONLY)
