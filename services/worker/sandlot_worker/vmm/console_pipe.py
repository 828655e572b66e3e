"""The end of what a guest's serial port has written to a named pipe."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sandlot_worker.vmm.interface import CONSOLE_BYTES

_PIPE_BYTES = 64 * 1024
# A serial port writes a byte at a time. A flood must not wake the worker for each.
_REST_S = 0.05


class ConsolePipe:
    def __init__(self, path: Path, on_output: Callable[[], None]) -> None:
        self._on_output = on_output
        self._tail = b""
        # As a writer too, so that the pipe never reads as ended.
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
