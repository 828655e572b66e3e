"""A worker's first steps, taken by its launcher while the database and the services start."""

import asyncio
import fcntl
import os
import threading
import time
from contextlib import suppress

from sandlot_shared.background import abandon
from sandlot_shared.errors import Failed
from sandlot_shared.settings import HostSettings
from sandlot_shared.sizes import Size
from sandlot_worker.host.programs import HostError
from sandlot_worker.machines.host import Host
from sandlot_worker.machines.layout import Layout
from sandlot_worker.machines.setup import fill_volume

# A boot that takes longer is left to the worker, which logs why.
_MOST_BOOT_S = 30
_POLL_S = 0.05


class Groundwork:
    """From its making until `lay` returns, a worker that starts in the folder waits."""

    def __init__(self, settings: HostSettings, root_certificate: str) -> None:
        self._settings = settings
        self._layout = Layout(settings)
        self._root_certificate = root_certificate
        self._is_given_up = threading.Event()
        self._turn = _take_turn(self._layout)

    def lay(self) -> None:
        """Blocks. Any trouble is left for the worker to meet and report."""
        try:
            with suppress(HostError, OSError, Failed):
                self._fill_volume()
                is_new = not any((*self._layout.bases.iterdir(), *self._layout.machines.iterdir()))
                if is_new and not self._is_given_up.is_set():
                    asyncio.run(self._build_base())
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

    async def _build_base(self) -> None:
        host = await Host.open(self._settings)
        host.have_guests_trust(self._root_certificate)
        building = asyncio.create_task(host.prepare_base(Size()))
        deadline = time.monotonic() + _MOST_BOOT_S
        try:
            while (
                not (building.done() or self._is_given_up.is_set()) and time.monotonic() < deadline
            ):
                await asyncio.wait([building], timeout=_POLL_S)
        finally:
            abandon(building)
            await asyncio.wait([building])
            await host.close()


def wait_for_groundwork(settings: HostSettings) -> None:
    """Blocks."""
    os.close(_take_turn(Layout(settings)))


def _take_turn(layout: Layout) -> int:
    layout.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    fd = os.open(layout.root, os.O_RDONLY)
    fcntl.flock(fd, fcntl.LOCK_EX)
    return fd
