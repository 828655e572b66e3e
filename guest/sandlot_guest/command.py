"""One command, and the readers of its output."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable

from sandlot_guest import protocol
from sandlot_guest.cgroups import Cgroups, Tree
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.input import Input
from sandlot_guest.loop import Loop
from sandlot_guest.output import Stream
from sandlot_guest.protocol import frame

STALL_S = 30.0
_FRAME_BYTES = 64 * 1024
_KILLED = 128 + signal.SIGKILL
_REMEMBERED_SIGNALS = 16
_LABEL_BYTES = 1024


class Command:
    def __init__(
        self,
        loop: Loop,
        streams: tuple[Stream, Stream],
        cgroups: Cgroups,
        fingerprint: bytes,
        label: list[bytes],
        tell_exit: Callable[[bytes], None],
    ) -> None:
        """`label` is its id, its user, its note and its arguments."""
        self.fingerprint = fingerprint
        self.pid = 0
        self.input: Input | None = None
        self._label = protocol.pack_fields(label)[: _LABEL_BYTES + len(label[2])]
        self._started_ns = time.time_ns()
        self._ending = (0, 0)
        self._tell_exit = tell_exit
        self._exit_is_known = False
        self.streams = streams
        for stream in streams:
            stream.on_output = self.on_output
        self.readers: list[Reader] = []
        self.tree: Tree | None = None
        self.exit_frame = b""
        self.signal_keys: deque[tuple[bytes, bytes]] = deque(maxlen=_REMEMBERED_SIGNALS)
        self._loop = loop
        self._cgroups = cgroups
        self._killed_as: int | None = None
        self.until_output_ends = False
        self.on_end: Callable[[], None] = lambda: None
        # How its main process ended, while its output is still open.
        self._held_ending: tuple[int, int] | None = None

    def describe(self) -> bytes:
        is_terminal = bool(self.input and self.input.is_terminal)
        sizes, has_ended = (stream.end for stream in self.streams), bool(self.exit_frame)
        facts = (self.pid, self._started_ns, is_terminal, *sizes, has_ended, *self._ending)
        return frame(protocol.COMMAND, protocol.COMMAND_HEAD.pack(*facts) + self._label)

    def account_for_exit(self, *, seen: bool = False) -> None:
        """The host learns of an exit through a reader, or else from us."""
        self._exit_is_known |= seen
        if self.exit_frame and not (self.readers or self._exit_is_known):
            self._exit_is_known = True
            self._tell_exit(self.describe())

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL and self._killed_as is None:
            self._killed_as = protocol.SIGNALED
        if self.tree:
            self._cgroups.signal(self.tree, number)

    def time_out(self) -> None:
        if self._held_ending:
            self.end(protocol.TIMED_OUT, _KILLED)  # As after any exit, its children live on.
        else:
            self._killed_as = protocol.TIMED_OUT
            self.signal(signal.SIGKILL)

    def on_output(self) -> None:
        if self._held_ending and not any(stream.is_open for stream in self.streams):
            self.end(*self._held_ending)
        for reader in self.readers[:]:
            reader.pump()

    def on_exit(self, status: int) -> None:
        signaled = os.WIFSIGNALED(status)
        exit_code = 128 + os.WTERMSIG(status) if signaled else os.WEXITSTATUS(status)
        outcome = protocol.SIGNALED if signaled else protocol.EXITED
        # A shell whose child was killed exits with the same code as if it had been itself.
        if exit_code == _KILLED:
            if self._killed_as is not None:
                outcome = self._killed_as
            elif self.tree and self.tree.had_oom_kill():
                outcome = protocol.OUT_OF_MEMORY
        if self.until_output_ends and self._killed_as is None:
            self._held_ending = outcome, exit_code
            for stream in self.streams:
                stream.expect_end()
        else:
            self.end(outcome, exit_code)

    def end(self, outcome: int, exit_code: int) -> None:
        self._held_ending = None
        self._loop.cancel(self.time_out)
        for stream in self.streams:
            stream.finish()
        if self.input:
            self.input.close()
        self._ending = (outcome, exit_code)
        self.exit_frame = frame(protocol.EXIT, protocol.EXIT_BODY.pack(outcome, exit_code))
        self.on_output()
        # Only now, so that the exit does not wait for the closing of pipes.
        for stream in self.streams:
            stream.expect_end()
        self.account_for_exit()
        self.on_end()


class Reader(Exchange):
    """Sends a command's output from its own cursors, and holds the process back meanwhile."""

    def __init__(
        self, loop: Loop, connection: Connection, command: Command, cursors: list[int], follow: bool
    ) -> None:
        self._loop = loop
        self._connection = connection
        self._command = command
        self._cursors = cursors
        self._stop_at = None
        if not follow and not command.exit_frame:
            self._stop_at = [stream.end for stream in command.streams]
        self._pending = DONE_FRAME
        connection.exchange = self
        command.readers.append(self)

    def pump(self) -> None:
        connection = self._connection
        while not connection.blocked:
            frames, caught_up = self._next_frames()
            last_frame = DONE_FRAME if self._stop_at else self._command.exit_frame
            if caught_up and last_frame:
                self._command.account_for_exit(seen=not self._stop_at)
                connection.finish(frames + last_frame)
                return
            if frames:
                connection.send(frames)
            self._hold()
            if connection.blocked:
                self._loop.call_later(STALL_S, self._let_go)
            if caught_up:
                break
        for stream in self._command.streams:
            stream.regulate()

    def pump_within(self, delay_s: float) -> None:
        """Output or the exit ends the wait."""
        self._hold()
        self._loop.call_later(delay_s, self.pump)

    def on_writable(self) -> None:
        self._loop.cancel(self._let_go)
        self.pump()

    def release(self) -> None:
        self._command.readers.remove(self)
        self._command.account_for_exit()
        self._loop.cancel(self.pump)
        self._loop.cancel(self._let_go)
        self._let_go()

    def _hold(self) -> None:
        for stream, cursor in zip(self._command.streams, self._cursors, strict=True):
            stream.holds[self] = cursor

    def _let_go(self) -> None:
        for stream in self._command.streams:
            stream.holds.pop(self, None)
            stream.regulate()

    def _next_frames(self) -> tuple[bytes, bool]:
        frames, self._pending = self._pending, b""
        caught_up = True
        for number, stream in enumerate(self._command.streams):
            cursor = self._cursors[number]
            end = self._stop_at[number] if self._stop_at else stream.end
            if cursor == end:
                continue
            if (lost := min(stream.start, end) - cursor) > 0:
                frames += frame(protocol.GAP, protocol.GAP_BODY.pack(number, cursor, lost))
                cursor += lost
            if cursor < end:
                data = stream.read(cursor, min(end - cursor, _FRAME_BYTES))
                frames += frame(protocol.OUTPUT, protocol.OUTPUT_HEAD.pack(number, cursor) + data)
                cursor += len(data)
            self._cursors[number] = cursor
            caught_up = caught_up and cursor == end
        return frames, caught_up
