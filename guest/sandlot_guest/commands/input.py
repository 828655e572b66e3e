"""A command's input while it runs: a pipe, or a terminal."""

import fcntl
import os
import struct
from collections import deque
from select import EPOLLOUT

from sandlot_guest import errors
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.errors import RequestError
from sandlot_guest.loop import Loop

# Beyond this, a writer waits for the process to read.
_UNREAD_BYTES = 256 * 1024
# Each waiting writer holds up to 1 MiB of the agent's memory.
MAX_WAITING_WRITERS = 16
_REMEMBERED_KEYS = 64
_TIOCSWINSZ = 0x5414
_END_OF_FILE = b"\x04"


def set_size(terminal: int, size: bytes) -> None:
    columns, rows = map(int, size.split())
    fcntl.ioctl(terminal, _TIOCSWINSZ, struct.pack("HH4x", rows, columns))


class Input:
    def __init__(self, loop: Loop, fd: int, is_terminal: bool) -> None:
        self.is_terminal = is_terminal
        self.waiting: list[_Writer] = []
        self._loop = loop
        self._fd = fd
        self._unread = bytearray()
        self._ending = self._in_a_line = False
        self._keys: deque[bytes] = deque(maxlen=_REMEMBERED_KEYS)
        os.set_blocking(fd, False)

    def write(self, connection: Connection, key: bytes, data: bytes, is_last: bool) -> None:
        """Accepts all of `data` or none of it. A repeated key writes nothing."""
        if key not in self._keys and data and (self._ending or self._fd < 0):
            raise RequestError(errors.INPUT_CLOSED, "the command's input is closed")
        if len(self.waiting) >= MAX_WAITING_WRITERS:
            message = f"{MAX_WAITING_WRITERS} writes already wait for the command to read"
            raise RequestError(errors.TOO_MANY, message)
        connection.exchange = _Writer(self, connection, key, data, is_last)
        self._flush()

    def resize(self, size: bytes) -> None:
        if self._fd >= 0:
            set_size(self._fd, size)

    def close(self) -> None:
        if self._fd >= 0:
            self._loop.unwatch(self._fd)
            os.close(self._fd)
            self._fd = -1
        self._unread.clear()
        for writer in self.waiting[:]:
            writer.connection.finish(DONE_FRAME)

    def _flush(self, _events: int = 0) -> None:
        while self.waiting and len(self._unread) < _UNREAD_BYTES:
            self._take(self.waiting[0])
        try:
            if self._unread and self._fd >= 0:
                del self._unread[: os.write(self._fd, self._unread)]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
        if self._fd < 0 or (self._ending and not self._unread):
            self.close()
        elif self._unread or self.waiting:
            self._loop.watch(self._fd, EPOLLOUT, self._flush)
        else:
            self._loop.unwatch(self._fd)

    def _take(self, writer: "_Writer") -> None:
        if writer.key not in self._keys:
            self._keys.append(writer.key)
            self._unread += writer.data
            if writer.data:
                self._in_a_line = writer.data[-1] not in b"\r\n"
            if writer.is_last and self.is_terminal:
                # In the middle of a line, the first Ctrl-D only flushes the line, so send two.
                self._unread += _END_OF_FILE * (1 + self._in_a_line)
                self._in_a_line = False
            elif writer.is_last:
                self._ending = True
        writer.connection.finish(DONE_FRAME)


class _Writer(Exchange):
    def __init__(
        self, target: Input, connection: Connection, key: bytes, data: bytes, is_last: bool
    ) -> None:
        self.connection, self.key, self.data, self.is_last = connection, key, data, is_last
        self._target = target
        target.waiting.append(self)

    def release(self) -> None:
        self._target.waiting.remove(self)
