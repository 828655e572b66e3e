"""A worker's first steps, taken by its launcher while the database and the services start."""

import asyncio
import fcntl
import os
import threading
from contextlib import suppress

import structlog

from sandlot_shared.settings import HostSettings
from sandlot_shared.sizes import Size
from sandlot_worker.host.blocking import uninterrupted
from sandlot_worker.machines.host import Host
from sandlot_worker.machines.layout import Layout
from sandlot_worker.machines.setup import fill_volume

_POLL_S = 0.05

log = structlog.get_logger()


class Groundwork:
    """From its making until `lay` returns, a worker that starts in the folder waits."""

    def __init__(self, settings: HostSettings, root_certificate: str) -> None:
        self._settings = settings
        self._layout = Layout(settings)
        self._root_certificate = root_certificate
        self._is_given_up = threading.Event()
        self._turn = _open_root(self._layout)
        fcntl.flock(self._turn, fcntl.LOCK_EX)

    def lay(self) -> None:
        """Blocks. What fails here, the worker tries again."""
        try:
            self._fill_volume()
            if not any((*self._layout.bases.iterdir(), *self._layout.machines.iterdir())):
                asyncio.run(self._build_base_unless_given_up())
        except Exception as error:
            log.warning("left the data folder for the worker to ready", why=repr(error))
        finally:
            os.close(self._turn)

    def give_up(self) -> None:
        """From any thread."""
        self._is_given_up.set()

    def _fill_volume(self) -> None:
        lock_fd = self._layout.lock()
        try:
            fill_volume(self._settings, self._layout, lambda _: None)
        finally:
            os.close(lock_fd)

    async def _build_base_unless_given_up(self) -> None:
        building = asyncio.create_task(self._build_base())
        while not (building.done() or self._is_given_up.is_set()):
            await asyncio.wait([building], timeout=_POLL_S)
        building.cancel()
        with suppress(asyncio.CancelledError):
            await building

    async def _build_base(self) -> None:
        host = await Host.open(self._settings, log.info)
        try:
            host.have_guests_trust(self._root_certificate)
            await host.prepare_base(Size())
        finally:
            await uninterrupted(host.close())


async def wait_for_groundwork(settings: HostSettings) -> None:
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
