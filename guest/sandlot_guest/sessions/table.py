"""The table of sessions and contexts, and the requests that open, list and close them."""

import os
from collections.abc import Callable
from functools import partial

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Account, Accounts
from sandlot_guest.cgroups import Cgroups
from sandlot_guest.commands.output import Budget
from sandlot_guest.commands.spawn import CannotExecute
from sandlot_guest.connection import DONE_FRAME, Connection
from sandlot_guest.errors import RequestError, error_for, printable
from sandlot_guest.loop import Loop
from sandlot_guest.sessions import programs
from sandlot_guest.sessions.context import NO_INTERPRETER, Context, Reports
from sandlot_guest.sessions.process import Process
from sandlot_guest.sessions.session import Session
from sandlot_guest.trust import Trust

MAX_OPEN = 64
MAX_REMEMBERED = 256
_NOUNS = {protocol.SHELL_SESSION: "session", protocol.CODE_CONTEXT: "context"}


def install_kernel_script(source: bytes) -> None:
    os.mkdir(programs.FOLDER)
    with open(programs.KERNEL_SCRIPT, "wb") as script:
        script.write(source)


class Sessions:
    def __init__(
        self, loop: Loop, accounts: Accounts, trust: Trust, cgroups: Cgroups, budget: Budget
    ) -> None:
        self._loop, self._accounts, self._trust = loop, accounts, trust
        self._new_process = partial(Process, loop, cgroups, budget)
        self._reports = Reports()
        # For each kind, by id, oldest first.
        self._known: dict[bytes, dict[bytes, Session]] = {kind: {} for kind in _NOUNS}

    def open(self, connection: Connection, fields: list[bytes]) -> None:
        kind, session_id, fingerprint = fields[:3]
        session = self._known[kind].get(session_id) or self._open(fields)
        if session.fingerprint != fingerprint:
            message = f"{_NOUNS[kind]} {printable(session_id)} was opened with another request"
            raise RequestError(errors.IDEMPOTENCY_MISMATCH, message)
        connection.send(DONE_FRAME + session.describe() + DONE_FRAME)

    def describe_all(self, connection: Connection, fields: list[bytes]) -> None:
        kind, only = fields
        found = [self._find(kind, only)] if only else self._known[kind].values()
        connection.send(DONE_FRAME + b"".join(each.describe() for each in found) + DONE_FRAME)

    def close(self, connection: Connection, fields: list[bytes]) -> None:
        kind, reference = fields
        session = self._find(kind, reference)
        session.stop("it was closed")
        if isinstance(session, Context):
            del self._known[kind][session.id]
        connection.send(DONE_FRAME)

    def restart_context(self, connection: Connection, fields: list[bytes]) -> None:
        context = self.for_command(protocol.CODE_CONTEXT, fields[0])
        assert isinstance(context, Context)
        context.restart(fields[1])
        connection.send(DONE_FRAME)

    def read_report(self, connection: Connection, fields: list[bytes]) -> None:
        report, size = self._reports.find(fields[0]), protocol.MAX_DATA_BYTES
        chunks = (
            protocol.frame(protocol.CHUNK, report[start : start + size])
            for start in range(0, len(report), size)
        )
        connection.send(b"".join((DONE_FRAME, *chunks, protocol.file_end(b"", len(report)))))

    def for_command(self, kind: bytes, reference: bytes) -> Session:
        """The default context is opened at its first use."""
        is_default = (kind, reference) == (protocol.CODE_CONTEXT, protocol.DEFAULT_CONTEXT)
        if is_default and not self._lookup(kind, reference):
            return self._open([kind, reference, b"", b"", b"", b""])
        return self._find(kind, reference)

    def on_exit(self, pid: int, status: int) -> None:
        for sessions in self._known.values():
            for session in sessions.values():
                if session.process and session.process.pid == pid:
                    session.on_process_exit(status)

    def _lookup(self, kind: bytes, reference: bytes) -> Session | None:
        """A name stands for the newest session that has had it."""
        newest_first = reversed(self._known[kind].values())
        return next((each for each in newest_first if reference in (each.id, each.name)), None)

    def _find(self, kind: bytes, reference: bytes) -> Session:
        if session := self._lookup(kind, reference):
            return session
        why = "a boot from the disk loses them all, and a rollback the newer ones"
        message = f"there is no {_NOUNS[kind]} {printable(reference)}; {why}"
        raise RequestError(errors.NOT_FOUND, message)

    def _open(self, fields: list[bytes]) -> Session:
        kind, session_id, fingerprint, name, user, cwd, *variables = fields
        known, is_shell = self._known[kind], kind == protocol.SHELL_SESSION
        ended = [each for each in known.values() if each.ending and is_shell]
        if len(known) - len(ended) >= MAX_OPEN:
            message = f"a sandbox has at most {MAX_OPEN} {_NOUNS[kind]}s open; close one"
            raise RequestError(errors.TOO_MANY, message)
        if name and (namesake := self._lookup(kind, name)) and namesake not in ended:
            message = f"name: there already is a {_NOUNS[kind]} {printable(name)}"
            raise RequestError(errors.NAME_TAKEN, message)
        account, label = self._accounts.find(user), [session_id, fingerprint, name]
        cwd = cwd and self._accounts.absolute(account, cwd, 0)
        # A kernel gets the sandbox's variables with each cell, as one that was saved warm has to.
        variables = variables if is_shell else []
        launch: Callable[[], Process] = partial(self._launch, is_shell, account, cwd, variables)
        if is_shell:
            session = Session(self._loop, label, account, launch)
        else:
            session = Context(self._loop, label, account, launch, self._reports)
        known[session_id] = session
        if len(ended) >= MAX_REMEMBERED:
            del known[ended[0].id]
        return session

    def _launch(
        self, is_shell: bool, account: Account, cwd: bytes, variables: list[bytes]
    ) -> Process:
        variables = self._trust.variables + account.variables + variables
        program = programs.Shell if is_shell else programs.Kernel
        try:
            return self._new_process(program, account, cwd, variables)
        except CannotExecute as failure:
            message = f"a session needs a shell: {failure.message}" if is_shell else NO_INTERPRETER
            raise RequestError(errors.UNSATISFIABLE, message) from None
        except OSError as error:
            raise error_for(error, programs.FOLDER) from None
