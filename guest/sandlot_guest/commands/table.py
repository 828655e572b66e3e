"""The table of commands, and the requests that start, read and signal them."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Account, Accounts
from sandlot_guest.cgroups import Cgroups, ProcessTree
from sandlot_guest.commands.command import Command, Reader
from sandlot_guest.commands.exits import ExitReporter
from sandlot_guest.commands.input import Input
from sandlot_guest.commands.keep_awake import KeepAwake
from sandlot_guest.commands.output import Budget, Outputs
from sandlot_guest.commands.spawn import CannotExecute, find_shell, shell_argv, spawn
from sandlot_guest.connection import DONE_FRAME, Connection
from sandlot_guest.errors import RequestError, error_for, printable
from sandlot_guest.loop import Loop
from sandlot_guest.services import directory
from sandlot_guest.services.container import Container
from sandlot_guest.sessions.session import SessionCommand
from sandlot_guest.sessions.table import Sessions
from sandlot_guest.trust import Trust

MAX_RUNNING = 128
MAX_REMEMBERED = 1024


class Commands:
    """All commands of the guest, by id. Starting an id that is known does not run it again."""

    def __init__(self, loop: Loop, accounts: Accounts, keep_awake: KeepAwake, trust: Trust) -> None:
        self.exits = ExitReporter()
        self._trust = trust
        self._keep_awake = keep_awake
        self._loop = loop
        self._accounts = accounts
        self._has_booted = False
        self._cgroups = Cgroups()
        self._budget = Budget()
        self.sessions = Sessions(loop, accounts, trust, self._cgroups, self._budget)
        self._spare: Outputs | None = None
        self._last_owner = (0, 0)
        self._known: dict[bytes, Command] = {}
        self._running: dict[int, Command] = {}
        self._ended: deque[bytes] = deque()

    def start(self, connection: Connection, fields: list[bytes]) -> None:
        self._start(connection, fields, self._launch)

    def start_in_session(self, connection: Connection, fields: list[bytes]) -> None:
        self._start(connection, fields[2:], partial(self._submit, fields[0], fields[1]))

    def start_in_service(self, connection: Connection, service: bytes, fields: list[bytes]) -> None:
        self._start(connection, fields, partial(self._launch_in_service, service))

    def _start(
        self, connection: Connection, fields: list[bytes], launch: Callable[[list[bytes]], Command]
    ) -> None:
        command_id, fingerprint, flags = fields[0], fields[1], int(fields[2])
        command = self._known.get(command_id) or launch(fields)
        if command.fingerprint != fingerprint:
            message = f"command {printable(command_id)} was started with another request"
            raise RequestError(errors.IDEMPOTENCY_MISMATCH, message)
        if not flags & protocol.FOLLOW:
            connection.send(DONE_FRAME)
            return
        Reader(self._loop, connection, command, [0, 0], flags).pump()

    def start_templates_command(self) -> None:
        """Starts the template's start command once for each boot.

        A clone already has it running.
        """
        if not self._has_booted and (script := self._accounts.start_command()):
            flags = b"%d" % protocol.SHELL
            with suppress(RequestError):
                self._launch([b"template", b"", flags, *[b""] * 5, b"1", script, b""])
        self._has_booted = True

    def attach(self, connection: Connection, fields: list[bytes]) -> None:
        command_id, stdout_offset, stderr_offset, flags = fields
        command = self._find(command_id)
        cursors = [int(stdout_offset), int(stderr_offset)]
        for stream, cursor in zip(command.streams, cursors, strict=True):
            if not 0 <= cursor <= stream.end:
                message = f"offset {cursor} is outside the {stream.end} bytes written so far"
                raise RequestError(errors.INVALID_REQUEST, message)
        Reader(self._loop, connection, command, cursors, int(flags)).pump()

    def signal(self, connection: Connection, fields: list[bytes]) -> None:
        command_id, number, key = fields
        if not 1 <= int(number) <= 64:
            raise RequestError(errors.INVALID_REQUEST, f"signal: there is no signal {int(number)}")
        command = self._find(command_id)
        if not key or (key, number) not in command.signal_keys:
            command.signal_keys.append((key, number))
            command.signal(int(number))
        connection.send(DONE_FRAME)

    def write_input(self, connection: Connection, fields: list[bytes]) -> None:
        command_id, key, is_last, data = fields
        if (target := self._find(command_id).input) is None:
            raise RequestError(errors.INPUT_CLOSED, "the command was started without an open input")
        target.write(connection, key, data, bool(is_last))

    def resize(self, connection: Connection, fields: list[bytes]) -> None:
        if (target := self._find(fields[0]).input) is None or not target.is_terminal:
            raise RequestError(errors.INVALID_REQUEST, "the command has no terminal")
        target.resize(fields[1])
        connection.send(DONE_FRAME)

    def describe_all(self, connection: Connection, fields: list[bytes]) -> None:
        only, found = fields[0], list(self._known.values())
        if only.isdigit():
            found = [command for command in found if command.pid == int(only)][-1:]
        elif only:
            found = [self._known[only]] if only in self._known else []
        described = b"".join(command.describe() for command in found)
        connection.send(DONE_FRAME + described + DONE_FRAME)

    def reap(self) -> None:
        """Collect every child that has exited, orphans too."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if pid == 0:
                break
            if pid in self._running:
                command = self._running.pop(pid)
                command.on_exit(status)
                self._keep_awake.release(command)
                if command.tree:
                    self._cgroups.retire(command.tree)
                command.bound_wait_for_output()
            else:
                self.sessions.on_exit(pid, status)
        self._cgroups.remove_empty()
        # Open the next command's pipes now, to save it the time. It most often has the same user.
        with suppress(OSError):
            self._next_outputs().open_pipes(*self._last_owner)

    def _next_outputs(self) -> Outputs:
        """The spare pipes, for a command without a terminal. They stay spare if it is refused."""
        self._spare = self._spare or Outputs(self._loop, self._budget)
        return self._spare

    def _consume_spare(self, outputs: Outputs, account: Account) -> None:
        if outputs is self._spare:
            self._spare, self._last_owner = None, (account.uid, account.gid)

    def _find(self, command_id: bytes) -> Command:
        if command_id not in self._known:
            raise RequestError(errors.NOT_FOUND, f"there is no command {printable(command_id)}")
        return self._known[command_id]

    def _launch_in_service(self, service: bytes, fields: list[bytes]) -> Command:
        with closing(directory.find(service)) as container:
            return self._launch(fields, container)

    def _launch(self, fields: list[bytes], container: Container | None = None) -> Command:
        command_id, fingerprint, flags, user, cwd, timeout_s, size, note = fields[:8]
        count, *rest, stdin = fields[8:]
        self._require_room()
        accounts = container.accounts if container else self._accounts
        account, argv = accounts.find(user), rest[: int(count)]
        variables = account.variables + rest[int(count) :]
        if container:
            with container:
                # A service's account often has no login shell, and a profile would reset its PATH.
                argv = shell_argv(argv[0]) if int(flags) & protocol.SHELL else argv
                argv[0] = argv[0] or find_shell()
        else:
            variables = self._trust.variables + variables
            argv = shell_argv(argv[0]) if int(flags) & protocol.SHELL else argv
        outputs = Outputs(self._loop, self._budget) if size else self._next_outputs()
        command = Command(
            self._loop,
            outputs.streams,
            self._cgroups,
            fingerprint,
            [command_id, account.name, note, *argv],
            self.exits.report,
        )
        command.until_output_ends = bool(int(flags) & protocol.UNTIL_OUTPUT_ENDS)
        command.on_end = partial(self._remember, command_id)
        cwd = cwd and accounts.absolute(account, cwd, int(flags))
        command.folder = cwd or account.start
        given = None if int(flags) & protocol.OPEN_INPUT else stdin
        start = partial(spawn, account, argv, cwd, variables, given, size, outputs)
        try:
            if container:
                command.service = container.service
                command.tree, pid, input_fd = self._spawn_in(container, account, start)
            else:
                self._cgroups.prepare_for_spawn()
                pid, input_fd = start()
                command.tree = self._cgroups.claim()
        except CannotExecute as failure:
            self._consume_spare(outputs, account)
            stream = command.streams[protocol.STDOUT if size else protocol.STDERR]
            stream.append(f"{failure.message}\n".encode())
            command.end(protocol.EXITED, failure.exit_code)
        else:
            self._consume_spare(outputs, account)
            self._running[pid] = command
            command.pid = pid
            if input_fd is not None:
                command.input = Input(self._loop, input_fd, is_terminal=bool(size))
            if int(flags) & protocol.KEEP_AWAKE:
                self._keep_awake.hold(command)
            if timeout_s:
                self._loop.call_later(float(timeout_s), command.time_out)
        self._known[command_id] = command
        return command

    def _spawn_in(
        self, container: Container, account: Account, start: Callable[..., tuple[int, int | None]]
    ) -> tuple[ProcessTree, int, int | None]:
        tree = self._cgroups.nest(container.cgroup)
        try:
            with container:
                return tree, *start(partial(container.start, tree, account))
        except (CannotExecute, RequestError):
            self._cgroups.retire(tree)
            raise

    def _submit(self, kind: bytes, reference: bytes, fields: list[bytes]) -> Command:
        command_id, fingerprint, flags, _, _, timeout_s, _, note = fields[:8]
        _, script, *variables, stdin = fields[8:]
        self._require_room()
        session = self.sessions.for_command(kind, reference)
        session.admit()
        label = [command_id, session.account.name, note, session.program, b"-c", b"--", script]
        streams = Outputs(self._loop, self._budget).streams
        command = SessionCommand(
            self._loop, streams, self._cgroups, fingerprint, label, self.exits.report
        )
        variables = self._trust.variables + session.account.variables + variables
        files = session.files_for(script, variables)
        if not int(flags) & protocol.OPEN_INPUT:
            files[b"stdin"] = stdin
        try:
            command.prepare(command_id, session.account, files)
        except OSError as error:
            raise error_for(error, b"the command's files") from None

        def on_end() -> None:
            self._keep_awake.release(command)
            self._remember(command_id)
            session.on_command_end(command)

        command.on_end = on_end
        self._known[command_id] = command
        if int(flags) & protocol.KEEP_AWAKE:
            self._keep_awake.hold(command)
        if timeout_s:
            self._loop.call_later(float(timeout_s), command.time_out)
        session.submit(command)
        return command

    def _require_room(self) -> None:
        if len(self._known) - len(self._ended) >= MAX_RUNNING:
            raise RequestError(
                errors.TOO_MANY, f"a sandbox runs at most {MAX_RUNNING} commands at once"
            )

    def _remember(self, command_id: bytes) -> None:
        self._ended.append(command_id)
        if len(self._ended) > MAX_REMEMBERED:
            for stream in self._known.pop(self._ended.popleft()).streams:
                stream.trim(0)
