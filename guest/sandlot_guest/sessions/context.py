"""A context: a session whose program is a Python kernel, and whose commands are cells."""

from collections.abc import Callable

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Account
from sandlot_guest.errors import RequestError
from sandlot_guest.loop import Loop
from sandlot_guest.sessions.process import Process
from sandlot_guest.sessions.session import NOT_RUN, Session, SessionCommand

NO_INTERPRETER = (
    "this sandbox's python3 is missing or lacks IPython, which runs cells; use the template "
    "`science` or one built FROM it, or run `pip install ipython` in the sandbox"
)
# How the kernel exits if it cannot import IPython.
_LACKS_IPYTHON = 127 << 8
_FAILED = 1 << 8
_KEPT_BYTES = 2 * protocol.MAX_REPORT_BYTES
_KEPT_REPORTS = 1024
_LOST = b'{"truncated": true}'


class Reports:
    """The latest cells' results and errors, as JSON. None stands for a missing interpreter."""

    def __init__(self) -> None:
        self._reports: dict[bytes, bytes | None] = {}
        self._size_bytes = 0

    def add(self, cell_id: bytes, report: bytes | None) -> None:
        self._reports[cell_id] = report
        self._size_bytes += len(report or b"")
        while self._size_bytes > _KEPT_BYTES or len(self._reports) > _KEPT_REPORTS:
            self._size_bytes -= len(self._reports.pop(next(iter(self._reports))) or b"")

    def find(self, cell_id: bytes) -> bytes:
        if (report := self._reports.get(cell_id, _LOST)) is None:
            raise RequestError(errors.UNSATISFIABLE, NO_INTERPRETER)
        return report


class Context(Session):
    """Unlike a shell, a kernel that has gone is replaced, but only once a cell has said so."""

    noun, program = "kernel", b"python3"

    def __init__(
        self,
        loop: Loop,
        label: list[bytes],
        account: Account,
        launch: Callable[[], Process],
        reports: Reports,
    ) -> None:
        self._reports = reports
        self._restart_key = b""
        self._loss_is_known = False
        super().__init__(loop, label, account, launch)

    def admit(self) -> None:
        if self.ending and (self._loss_is_known or self.ending == NO_INTERPRETER):
            self._start()

    def files_for(self, script: bytes, variables: list[bytes]) -> dict[bytes, bytes]:
        return {b"script": script, b"variables": b"\0".join(variables), b"report": b""}

    def submit(self, command: SessionCommand) -> None:
        if self.ending:
            self._skip(command, self.ending, NOT_RUN)
        else:
            super().submit(command)

    def restart(self, key: bytes) -> None:
        if key and key == self._restart_key:
            return
        self._restart_key = key
        self.stop("it was restarted")
        self._loss_is_known = True
        self._start()

    def on_process_exit(self, status: int) -> None:
        if status == _LACKS_IPYTHON and self.process and not self.process.has_started:
            self._lose_process(status, NO_INTERPRETER)
        else:
            super().on_process_exit(status)

    def _start(self) -> None:
        super()._start()
        self._loss_is_known = False

    def _finish(self, command: SessionCommand, status: int) -> None:
        report: bytes | None
        if self.ending == NO_INTERPRETER:
            report = None
        elif self.ending:
            self._loss_is_known = True
            fate = "the context has lost its variables, and the next cell starts a new kernel"
            when = "" if command.has_begun else " before this cell could run"
            report = _error("KernelDied", f"{self.ending}{when}; {fate}")
            status = status or _FAILED  # The kernel may have exited with 0.
        elif not command.has_begun:
            report = _error("NotRun", "the cell was stopped while it waited for its kernel")
        else:
            report = command.files.read(b"report", protocol.MAX_REPORT_BYTES) or _LOST
        self._reports.add(command.id, report)
        super()._finish(command, status)


def _error(name: str, message: str) -> bytes:
    """The message is the agent's own, and holds nothing that JSON would have to escape."""
    return b'{"error": {"name": "%b", "message": "%b"}}' % (name.encode(), message.encode())
