"""A session, and its queue of commands. Each of those is an ordinary command of the agent."""

import os
import signal
from collections import deque
from collections.abc import Callable

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Account
from sandlot_guest.commands.command import Command
from sandlot_guest.commands.input import Input
from sandlot_guest.errors import RequestError, printable
from sandlot_guest.loop import Loop
from sandlot_guest.sessions.folder import Folder
from sandlot_guest.sessions.process import Process

# These give up the rest of a command. Any other signal only goes to its programs.
_STOPPING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)
_KILL_EVERY_S = 0.25
# The wait status of a command that could not run, as a shell gives it.
NOT_RUN = 126 << 8


class SessionCommand(Command):
    """While it has a `session`, it is queued or running there, and that handles its signals."""

    session: "Session | None" = None
    id: bytes
    files: Folder
    has_begun = False
    stopped_by = 0
    _input_holder: int | None = None

    def prepare(self, command_id: bytes, account: Account, files: dict[bytes, bytes]) -> None:
        """Makes its files. Without one for `stdin`, the input stays open."""
        self.id, self.files = command_id, Folder(account)
        try:
            for name, content in files.items():
                self.files.add_file(name, content)
            if b"stdin" not in files:
                reader, writer = self.files.add_fifo(b"stdin")
                # If the input ended before the program opened it, that would wait for ever.
                self._input_holder = os.open(b"/proc/self/fd/%d" % reader, os.O_RDWR)
                os.close(reader)
                self.input = Input(self._loop, writer, is_terminal=False)
            self.files.add_outputs(self.streams)
        except OSError:
            self.files.remove()
            raise

    def release_input(self) -> None:
        if self._input_holder is not None:
            os.close(self._input_holder)
            self._input_holder = None

    def signal(self, number: int) -> None:
        super().signal(number)
        if self.session:
            self.session.signal(self, number)


class Session:
    """A shell. Once that has gone, the session has ended for good, and `ending` says why."""

    noun, program = "shell", b"sh"

    def __init__(
        self, loop: Loop, label: list[bytes], account: Account, launch: Callable[[], Process]
    ) -> None:
        self.id, self.fingerprint, self.name = label
        self.account = account
        self.ending = ""
        self.process: Process | None = None
        self._loop, self._launch = loop, launch
        self._queue: deque[SessionCommand] = deque()
        # The command that the process runs, or whose output is still being drained.
        self._current: SessionCommand | None = None
        self._deferred_signals: list[int] = []
        self._kills = 0
        self._start()

    def describe(self) -> bytes:
        running = next((each.id for each in (self._current, *self._queue) if each), b"")
        folder = self.process.cwd() if self.process else b""
        fields = [self.id, self.name, self.account.name, running, self.ending.encode(), folder]
        return protocol.frame(protocol.SESSION, protocol.pack_fields(fields))

    def admit(self) -> None:
        """Raises the error for a command that cannot be queued."""
        if self.ending:
            message = f"session {printable(self.name or self.id)} has ended: {self.ending}"
            raise RequestError(errors.SESSION_ENDED, message)

    def files_for(self, script: bytes, variables: list[bytes]) -> dict[bytes, bytes]:
        return {b"script": script}

    def submit(self, command: SessionCommand) -> None:
        command.session = self
        command.folder = self.process.cwd() if self.process else b""
        self._queue.append(command)
        self._run_next()

    def on_command_end(self, command: SessionCommand) -> None:
        if command is self._current:
            self._current = None
            self._run_next()

    def signal(self, command: SessionCommand, number: int) -> None:
        if command is not self._current:
            if number in _STOPPING:
                self._queue.remove(command)
                cause = f"the {self.noun} was still starting"
                if self._current:
                    cause = f"it was still waiting for command {printable(self._current.id)}"
                self._skip(command, cause, number)
            return
        assert self.process
        if number in _STOPPING and command.stopped_by != signal.SIGKILL:
            command.stopped_by = number
            if number == signal.SIGKILL:
                self._kills = 0
                self._loop.call_later(_KILL_EVERY_S, self._kill_again)
        if not command.has_begun:
            self._deferred_signals.append(number)
            return
        if number in _STOPPING:
            self.process.interrupt()
        self.process.signal_children(number)

    def stop(self, why: str) -> None:
        if self.process:
            self.process.kill()
            self._lose_process(signal.SIGKILL, why)

    def on_process_exit(self, status: int) -> None:
        assert self.process
        why = f"its {self.noun} exited with code {os.WEXITSTATUS(status)}"
        if os.WIFSIGNALED(status):
            why = f"its {self.noun} was killed by signal {os.WTERMSIG(status)}"
            if os.WTERMSIG(status) == signal.SIGKILL and self.process.tree.had_oom_kill():
                why = f"its {self.noun} ran out of memory"
        self._lose_process(status, why)

    def _start(self) -> None:
        self.process, self.ending = self._launch(), ""
        self.process.on_begun, self.process.on_idle = self._on_begun, self._on_idle

    def _run_next(self) -> None:
        if self._queue and self.process and self.process.is_idle and not self._current:
            command = self._current = self._queue.popleft()
            command.pid, command.folder = self.process.pid, self.process.cwd()
            self._deferred_signals.clear()
            self.process.run(command.files)

    def _on_begun(self) -> None:
        if (command := self._current) and command.session:
            command.has_begun = True
            command.release_input()
            while self._deferred_signals:
                self.signal(command, self._deferred_signals.pop(0))

    def _on_idle(self, exit_code: int) -> None:
        if not ((command := self._current) and command.session):
            self._run_next()
            return
        assert self.process
        if not self.process.is_alone():
            command.tree = self.process.leave_tree()
        self._finish(command, command.stopped_by or exit_code << 8)
        if not (command.exit_frame or command.tree):
            # The process itself still holds the output, as after `exec 3>&1`.
            command.tree = self.process.leave_tree()
        command.bound_wait_for_output()

    def _kill_again(self) -> None:
        """The process may have started another program before it saw the interrupt."""
        assert self.process
        self._kills += 1
        if self._kills * _KILL_EVERY_S >= protocol.INTERRUPT_GRACE_S:
            grace = f"{protocol.INTERRUPT_GRACE_S} s"
            self.stop(f"its {self.noun} was killed, because it ignored an interrupt for {grace}")
        else:
            self.process.signal_children(signal.SIGKILL)
            self._loop.call_later(_KILL_EVERY_S, self._kill_again)

    def _lose_process(self, status: int, why: str) -> None:
        assert self.process
        process, self.process, self.ending = self.process, None, why
        complaint = process.close()
        if (command := self._current) and command.session:
            command.tree = process.tree
            self._finish(command, command.stopped_by or status)
            command.bound_wait_for_output()
        while self._queue:
            if complaint:
                self._queue[0].streams[protocol.STDERR].append(complaint)
            self._skip(self._queue.popleft(), why, NOT_RUN)

    def _skip(self, command: SessionCommand, why: str, status: int) -> None:
        command.streams[protocol.STDERR].append(f"sandlot: this did not run: {why}\n".encode())
        self._finish(command, status)

    def _finish(self, command: SessionCommand, status: int) -> None:
        """`status` is as `waitpid` gives it."""
        if command is self._current:
            self._loop.cancel(self._kill_again)
        command.session = None
        command.release_input()
        command.files.remove()
        if command.stopped_by == signal.SIGKILL:
            command.signal(signal.SIGKILL)
        command.on_exit(status)
