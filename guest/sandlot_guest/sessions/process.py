"""A session's shell or kernel while it runs. It takes one command at a time."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from select import EPOLLIN

from sandlot_guest.accounts import Account
from sandlot_guest.cgroups import Cgroups, ProcessTree
from sandlot_guest.commands.output import Budget, Outputs
from sandlot_guest.commands.spawn import spawn
from sandlot_guest.loop import Loop
from sandlot_guest.sessions.folder import Folder
from sandlot_guest.sessions.programs import Kernel, Shell

_REPORT_BYTES = 4096


class Process:
    """Calls `on_begun` once a command has its input open, and `on_idle` with its exit code.

    `on_idle` is also called once at the start, when the program is ready.
    """

    def __init__(
        self,
        loop: Loop,
        cgroups: Cgroups,
        budget: Budget,
        program: type[Shell | Kernel],
        account: Account,
        cwd: bytes,
        variables: list[bytes],
    ) -> None:
        self.on_begun: Callable[[], None] = lambda: None
        self.on_idle: Callable[[int], None] = lambda _: None
        self.is_idle = self.has_started = False
        self._loop, self._cgroups = loop, cgroups
        self._serial = self._last_exit_code = 0
        self._failure_code = 0
        self._folder = Folder(account)
        self._reports = self._folder.add_fifo(b"reports")
        self._program = program(self._folder.path + b"/reports")
        outputs = Outputs(loop, budget)
        self._own_output = outputs.streams
        try:
            cgroups.prepare_for_spawn()
            self.pid, lines = spawn(account, self._program.argv, cwd, variables, None, b"", outputs)
        except BaseException:
            self._close_reports()
            raise
        finally:
            for stream in outputs.streams:
                stream.expect_end()
                stream.on_output = lambda: None
        assert lines is not None
        os.set_blocking(lines, False)
        self._lines = lines
        self.tree = cgroups.adopt(self.pid)
        loop.watch(self._reports[0], EPOLLIN, self._on_reports)
        self._send(self._program.first_lines())
        self._ask_status()

    def cwd(self) -> bytes:
        with suppress(OSError):
            return os.readlink(b"/proc/%d/cwd" % self.pid)
        return b""

    def run(self, folder: Folder) -> None:
        self.is_idle, self._failure_code = False, 0
        self._serial += 1
        self._send(self._program.run_line(folder.path, self._last_exit_code))

    def interrupt(self) -> None:
        os.kill(self.pid, self._program.interrupt)
        # An answer that is on its way no longer counts: the signal could hit the next command.
        self._ask_status()

    def signal_children(self, number: int) -> None:
        for pid in self.tree.pids():
            if pid != self.pid:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def is_alone(self) -> bool:
        return self.tree.pids() == [self.pid] and not self.tree.had_oom_kill()

    def leave_tree(self) -> ProcessTree:
        """Moves on to a new cgroup, so that the next command's signals spare this one's jobs."""
        self._cgroups.remove_empty()
        left, self.tree = self.tree, self._cgroups.adopt(self.pid)
        self._cgroups.retire(left)
        return left

    def kill(self) -> None:
        """Kills the program and its present command."""
        self._cgroups.signal(self.tree, signal.SIGKILL)

    def close(self) -> bytes:
        """Call it once the program has gone. If it failed to start, returns its complaint."""
        os.close(self._lines)
        self._close_reports()
        self._cgroups.retire(self.tree)
        stdout, stderr = self._own_output
        stderr.read_remaining()
        complaint = bytes(stderr.read(stderr.start, stderr.end))
        stdout.trim(0)
        stderr.trim(0)
        return b"" if self.has_started else complaint

    def _close_reports(self) -> None:
        self._loop.unwatch(self._reports[0])
        for fd in self._reports:
            os.close(fd)
        self._folder.remove()

    def _send(self, lines: bytes) -> bool:
        # A full pipe already holds a status line, and a program that has gone will be reaped.
        with suppress(BlockingIOError, BrokenPipeError):
            return os.write(self._lines, lines) > 0
        return False

    def _ask_status(self) -> None:
        self._serial += self._send(self._program.status_line(self._serial + 1))

    def _on_reports(self, _events: int) -> None:
        try:
            reports = os.read(self._reports[0], _REPORT_BYTES)
        except BlockingIOError:
            return
        for report in reports.splitlines():
            word, _, rest = report.partition(b" ")
            exit_code = int(rest) & 0xFF if rest.isdigit() else 0
            if word in (b"begun", b"stopped"):
                self._failure_code = self._failure_code or exit_code
                self._ask_status()
                if word == b"begun":
                    self.on_begun()
            elif word == b"%d" % self._serial and not self.is_idle:
                self.is_idle = self.has_started = True
                self._last_exit_code = self._failure_code or exit_code
                self.on_idle(self._last_exit_code)
