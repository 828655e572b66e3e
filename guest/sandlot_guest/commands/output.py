"""A command's output: pipes that are read into ring buffers, under one memory budget."""

import os
from collections.abc import Callable
from io import FileIO
from select import EPOLLIN

from sandlot_guest.loop import Loop

RING_BYTES = 1024 * 1024
BUDGET_BYTES = 16 * 1024 * 1024
# What a running command keeps of each stream when the budget is spent.
TAIL_BYTES = 16 * 1024
# How far a process may run ahead of a reader that holds it back.
_WINDOW_BYTES = 64 * 1024
_READ_BYTES = 64 * 1024

# As large as a user can make a pipe, so that one read empties it.
_scratch = memoryview(bytearray(1024 * 1024))


class Budget:
    """Caps the memory of all streams together. Ended streams are trimmed first."""

    def __init__(self) -> None:
        self.used_bytes = 0
        # The streams that hold bytes, oldest first.
        self.streams: dict[Stream, None] = {}

    def enforce(self) -> None:
        if self.used_bytes <= BUDGET_BYTES:
            return
        for stream in sorted(self.streams, key=lambda stream: not stream.ended):
            stream.trim(0 if stream.ended else TAIL_BYTES)
            if self.used_bytes <= BUDGET_BYTES - RING_BYTES:
                return


class Stream:
    """The bytes from offset `start` to `end` of stdout or stderr.

    `holds` has the cursor of each reader that must not miss a byte. Nothing at or after a hold
    is evicted, and the pipe is left to fill while one lags.
    """

    def __init__(self, loop: Loop, budget: Budget) -> None:
        self.start = 0
        self.end = 0
        self.ended = False
        self.holds: dict[object, int] = {}
        self._loop = loop
        self._budget = budget
        self._data = bytearray()
        # Unlike `os.read`, FileIO raises no exception for an empty pipe, and exceptions are slow.
        self._read_end: FileIO | None = None
        self.write_end = -1
        self._watching = False
        self.on_output: Callable[[], None] | None = None

    def connect(self, pipe: tuple[int, int]) -> None:
        # Keeping the write end open spares the agent a wake-up for each pipe of a dying process.
        self._read_end, self.write_end = FileIO(pipe[0]), pipe[1]
        os.set_blocking(pipe[0], False)
        self.update_backpressure()

    @property
    def is_open(self) -> bool:
        return self._read_end is not None

    @property
    def is_held(self) -> bool:
        """Whether the agent has stopped reading the pipe because a reader lags."""
        return self.is_open and not self._watching

    def expect_end(self) -> None:
        """Closes the agent's write end, so the pipe ends when the command's last writer closes."""
        if self.write_end >= 0:
            os.close(self.write_end)
            self.write_end = -1

    def read(self, offset: int, size: int) -> bytearray:
        return self._data[offset - self.start : offset - self.start + size]

    def append(self, data: bytes | memoryview) -> None:
        self._data += data
        self.end += len(data)
        self._budget.used_bytes += len(data)
        self._budget.streams[self] = None
        self.trim(RING_BYTES)
        self._budget.enforce()

    def trim(self, keep_bytes: int) -> None:
        excess = min((self.end - keep_bytes, *self.holds.values())) - self.start
        if excess > 0:
            del self._data[:excess]
            self.start += excess
            self._budget.used_bytes -= excess
            if not self._data:
                del self._budget.streams[self]

    def update_backpressure(self) -> None:
        """Starts or stops reading the pipe. Call it after a hold has changed."""
        if self._read_end is None:
            return
        lagging = bool(self.holds) and self.end - min(self.holds.values()) >= _WINDOW_BYTES
        wanted = self.ended or not lagging
        if wanted != self._watching:
            if wanted:
                self._loop.watch(self._read_end.fileno(), EPOLLIN, self._on_readable)
            else:
                self._loop.unwatch(self._read_end.fileno())
            self._watching = wanted

    def read_remaining(self) -> None:
        """Reads what is in the pipe now, even if a reader lags."""
        # A pipe returns everything in one read, but a terminal returns a page at a time.
        left = len(_scratch)
        while left and (count := self._read_pipe(_scratch[:left])):
            self.append(_scratch[:count])
            left -= count

    def finish(self) -> None:
        """Ends the stream. Later output is still read, but discarded.

        Closing the pipe instead would kill a background child that goes on logging.
        """
        self.ended = True
        self.on_output = None
        self.read_remaining()
        self.update_backpressure()

    def _on_readable(self, _events: int) -> None:
        count = self._read_pipe(_scratch[:_READ_BYTES])
        if self.on_output and (count or not self.is_open):
            if count:
                self.append(_scratch[:count])
            self.on_output()

    def _read_pipe(self, buffer: memoryview) -> int:
        if self._read_end is None:
            return 0
        try:
            count = self._read_end.readinto(buffer)
        except OSError:
            count = 0  # A terminal fails this way once every process has closed it.
        if count == 0:
            self._loop.unwatch(self._read_end.fileno())
            self._read_end.close()
            self._read_end = None
        return count or 0


class Outputs:
    """A command's stdout and stderr. Their pipes can be made before the command is known."""

    def __init__(self, loop: Loop, budget: Budget) -> None:
        self.streams = (Stream(loop, budget), Stream(loop, budget))
        self._owner: tuple[int, int] | None = None

    def open_pipes(self, uid: int, gid: int) -> None:
        """The user must own the pipes, or `> /dev/stderr` could not reopen them."""
        if self._owner != (uid, gid):
            self._owner = None
            for stream in self.streams:
                if not stream.is_open:
                    stream.connect(os.pipe())
                os.fchown(stream.write_end, uid, gid)
            self._owner = uid, gid
