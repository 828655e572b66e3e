"""One command, and the readers of its output."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable

from sandlot_guest import protocol
from sandlot_guest.cgroups import Cgroups, ProcessTree
from sandlot_guest.commands.drain import Drain
from sandlot_guest.commands.input import Input
from sandlot_guest.commands.output import Stream
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.loop import Loop
from sandlot_guest.protocol import frame

STALL_S = 30.0
_FRAME_BYTES = 64 * 1024
_KILLED = 128 + signal.SIGKILL
_REMEMBERED_SIGNALS = 16
_LABEL_BYTES = 1024
_FOLDER_BYTES = 4096


class Command:
    def __init__(
        self,
        loop: Loop,
        streams: tuple[Stream, Stream],
        cgroups: Cgroups,
        fingerprint: bytes,
        label: list[bytes],
        report_exit: Callable[[bytes], None],
    ) -> None:
        """`label` is its id, its user, its note and its arguments."""
        self.fingerprint = fingerprint
        self.pid = 0
        self.folder = self.service = b""
        self.input: Input | None = None
        self._label = protocol.pack_fields(label)[: _LABEL_BYTES + len(label[2])]
        self._started_ns = time.time_ns()
        self._ending = (0, 0)
        self._report_exit = report_exit
        self._exit_is_known = False
        self.streams = streams
        for stream in streams:
            stream.on_output = self.on_output
        self.readers: list[Reader] = []
        self.tree: ProcessTree | None = None
        self.exit_frame = b""
        self.signal_keys: deque[tuple[bytes, bytes]] = deque(maxlen=_REMEMBERED_SIGNALS)
        self._loop = loop
        self._cgroups = cgroups
        self._killed_as: int | None = None
        self.until_output_ends = False
        self.on_end: Callable[[], None] = lambda: None
        # The outcome and exit code, once the main process has exited but its output is still open.
        self._pending_exit: tuple[int, int] | None = None
        self._drain: Drain | None = None

    def describe(self, with_folder: bool = False) -> bytes:
        is_terminal = bool(self.input and self.input.is_terminal)
        sizes, has_ended = (stream.end for stream in self.streams), bool(self.exit_frame)
        facts = (self.pid, self._started_ns, is_terminal, *sizes, has_ended, *self._ending)
        payload = protocol.COMMAND_HEAD.pack(*facts) + self._label
        kind = protocol.DESCRIPTION if with_folder else protocol.COMMAND
        if with_folder:
            payload = self.folder[:_FOLDER_BYTES] + b"\0" + payload
        if self.service:
            return frame(protocol.OF_SERVICE, b"%b\0%c%b" % (self.service, kind, payload))
        return frame(kind, payload)

    def account_for_exit(self, *, seen: bool = False) -> None:
        """Reports the exit to the host, unless a reader delivers it or already has."""
        self._exit_is_known |= seen
        if self.exit_frame and not (self.readers or self._exit_is_known):
            self._exit_is_known = True
            self._report_exit(self.describe())

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL and self._killed_as is None:
            self._killed_as = protocol.SIGNALED
        if self.tree:
            self._cgroups.signal(self.tree, number)

    def time_out(self) -> None:
        if self._drain:
            self._give_up_output()
        elif self._pending_exit:
            self.end(protocol.TIMED_OUT, _KILLED)  # As after any exit, its children live on.
        else:
            self._killed_as = protocol.TIMED_OUT
            self.signal(signal.SIGKILL)

    def on_output(self) -> None:
        if self._pending_exit and not self._has_open_output():
            self.end(*self._pending_exit)
        for reader in self.readers[:]:
            reader.pump()

    def on_exit(self, status: int) -> None:
        signaled = os.WIFSIGNALED(status)
        exit_code = 128 + os.WTERMSIG(status) if signaled else os.WEXITSTATUS(status)
        outcome = protocol.SIGNALED if signaled else protocol.EXITED
        # A shell also exits with 137 when its child is killed, so go by the code, not the signal.
        if exit_code == _KILLED:
            if self._killed_as is not None:
                outcome = self._killed_as
            elif self.tree and self.tree.had_oom_kill():
                outcome = protocol.OUT_OF_MEMORY
        if self._killed_as is not None:
            self.end(outcome, exit_code)
            return
        self._pending_exit = outcome, exit_code
        for stream in self.streams:
            stream.expect_end()
            stream.read_remaining()
        self.on_output()

    def bound_wait_for_output(self) -> None:
        """Limits the wait for background children that still hold the output.

        Call it after the exit, once the agent has left the command's cgroup.
        """
        if self._pending_exit and self.tree and not self.until_output_ends:
            self._drain = Drain(self._loop, self.tree, self.streams, self._give_up_output)

    def end(self, outcome: int, exit_code: int) -> None:
        was_held, self._pending_exit = self._pending_exit, None
        self._loop.cancel(self.time_out)
        if self._drain:
            self._drain.cancel()
        for stream in self.streams:
            stream.expect_end()
            stream.finish()
        if self.input:
            self.input.close()
        self._ending = (outcome, exit_code)
        kind = protocol.EXIT_OUTPUT_OPEN if was_held and self._has_open_output() else protocol.EXIT
        self.exit_frame = frame(kind, protocol.EXIT_BODY.pack(outcome, exit_code))
        self.on_output()
        self.account_for_exit()
        self.on_end()

    def _has_open_output(self) -> bool:
        return any(stream.is_open for stream in self.streams)

    def _give_up_output(self) -> None:
        if self._pending_exit:
            self.end(*self._pending_exit)


class Reader(Exchange):
    """Sends a command's output over one connection, and applies backpressure to the command.

    A reader that stays blocked for `STALL_S` releases its hold. The command then runs on, and the
    reader may get a gap.
    """

    def __init__(
        self, loop: Loop, connection: Connection, command: Command, cursors: list[int], flags: int
    ) -> None:
        self._loop = loop
        self._connection = connection
        self._command = command
        self._cursors = cursors
        self._stop_at = None
        if not flags & protocol.FOLLOW and not command.exit_frame:
            self._stop_at = [stream.end for stream in command.streams]
        self._pending = DONE_FRAME
        if flags & protocol.DESCRIBE:
            self._pending += command.describe(with_folder=True)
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
                self._loop.call_later(STALL_S, self._release_holds)
            if caught_up:
                break
        for stream in self._command.streams:
            stream.update_backpressure()

    def on_writable(self) -> None:
        self._loop.cancel(self._release_holds)
        self.pump()

    def release(self) -> None:
        self._command.readers.remove(self)
        self._command.account_for_exit()
        self._loop.cancel(self._release_holds)
        self._release_holds()

    def _hold(self) -> None:
        for stream, cursor in zip(self._command.streams, self._cursors, strict=True):
            stream.holds[self] = cursor

    def _release_holds(self) -> None:
        for stream in self._command.streams:
            stream.holds.pop(self, None)
            stream.update_backpressure()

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
