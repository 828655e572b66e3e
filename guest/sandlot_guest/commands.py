"""The table of commands, and the requests that start, read and signal them."""

import os
import time
from collections import deque
from contextlib import suppress
from functools import partial

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Account, Accounts
from sandlot_guest.cgroups import Cgroups
from sandlot_guest.command import Command, Reader
from sandlot_guest.connection import DONE_FRAME, Connection
from sandlot_guest.errors import Refusal, shown
from sandlot_guest.exits import Exits
from sandlot_guest.input import Input
from sandlot_guest.loop import Loop
from sandlot_guest.output import Budget, Outputs
from sandlot_guest.spawn import CannotExecute, shell_argv, spawn
from sandlot_guest.trust import Trust
from sandlot_guest.wakefulness import Wakefulness

MAX_RUNNING = 128
MAX_REMEMBERED = 1024
_LATEST_START_S = 0.05


class Commands:
    def __init__(
        self, loop: Loop, accounts: Accounts, wakefulness: Wakefulness, trust: Trust
    ) -> None:
        self.exits = Exits()
        self._trust = trust
        self._wakefulness = wakefulness
        self._loop = loop
        self._accounts = accounts
        self._has_booted = False
        self._cgroups = Cgroups()
        self._budget = Budget()
        self._spare: Outputs | None = None
        self._last_owner = (0, 0)
        self._known: dict[bytes, Command] = {}
        self._running: dict[int, Command] = {}
        self._ended: deque[bytes] = deque()

    def start(self, connection: Connection, fields: list[bytes]) -> None:
        command_id, fingerprint, flags = fields[0], fields[1], int(fields[2])
        known, began_at = self._known.get(command_id), time.monotonic()
        command = known or self._launch(fields)
        if command.fingerprint != fingerprint:
            message = f"command {shown(command_id)} was started with another request"
            raise Refusal(errors.IDEMPOTENCY_MISMATCH, message)
        if not flags & protocol.FOLLOW:
            connection.send(DONE_FRAME)
            return
        reader = Reader(self._loop, connection, command, [0, 0], follow=True)
        host_only_waits = flags & ~protocol.SHELL == protocol.FOLLOW and not command.input
        if host_only_waits and not (known or command.exit_frame):
            # A short command lasts about as long as its start, and then needs one answer only.
            reader.pump_within(min(2 * (time.monotonic() - began_at), _LATEST_START_S))
        else:
            reader.pump()

    def start_templates_command(self) -> None:
        """Once in each boot. A clone has it running already."""
        if not self._has_booted and (script := self._accounts.start_command()):
            flags = b"%d" % protocol.SHELL
            with suppress(Refusal):
                self._launch([b"template", b"", flags, *[b""] * 5, b"1", script, b""])
        self._has_booted = True

    def attach(self, connection: Connection, fields: list[bytes]) -> None:
        command_id, stdout_offset, stderr_offset, flags = fields
        command = self._find(command_id)
        cursors = [int(stdout_offset), int(stderr_offset)]
        for stream, cursor in zip(command.streams, cursors, strict=True):
            if not 0 <= cursor <= stream.end:
                message = f"offset {cursor} is outside the {stream.end} bytes written so far"
                raise Refusal(errors.INVALID_REQUEST, message)
        Reader(self._loop, connection, command, cursors, bool(int(flags) & protocol.FOLLOW)).pump()

    def signal(self, connection: Connection, fields: list[bytes]) -> None:
        command_id, number, key = fields
        if not 1 <= int(number) <= 64:
            raise Refusal(errors.INVALID_REQUEST, f"signal: there is no signal {int(number)}")
        command = self._find(command_id)
        if not key or (key, number) not in command.signal_keys:
            command.signal_keys.append((key, number))
            command.signal(int(number))
        connection.send(DONE_FRAME)

    def write_input(self, connection: Connection, fields: list[bytes]) -> None:
        command_id, key, is_last, data = fields
        if (target := self._find(command_id).input) is None:
            raise Refusal(errors.INPUT_CLOSED, "the command was started without an open input")
        target.write(connection, key, data, bool(is_last))

    def resize(self, connection: Connection, fields: list[bytes]) -> None:
        if (target := self._find(fields[0]).input) is None or not target.is_terminal:
            raise Refusal(errors.INVALID_REQUEST, "the command has no terminal")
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
                self._wakefulness.let_go(pid)
                if command.tree:
                    self._cgroups.retire(command.tree)
        self._cgroups.remove_empty()
        # The next command need not wait for its pipes, and most often has the last one's user.
        with suppress(OSError):
            self._next_outputs().open_pipes(*self._last_owner)

    def _next_outputs(self) -> Outputs:
        """For a command without a terminal. One that is refused leaves them to the next."""
        self._spare = self._spare or Outputs(self._loop, self._budget)
        return self._spare

    def _use_up(self, outputs: Outputs, account: Account) -> None:
        if outputs is self._spare:
            self._spare, self._last_owner = None, (account.uid, account.gid)

    def _find(self, command_id: bytes) -> Command:
        if command_id not in self._known:
            raise Refusal(errors.NOT_FOUND, f"there is no command {shown(command_id)}")
        return self._known[command_id]

    def _launch(self, fields: list[bytes]) -> Command:
        command_id, fingerprint, flags, user, cwd, timeout_s, size, note = fields[:8]
        count, *rest, stdin = fields[8:]
        if len(self._known) - len(self._ended) >= MAX_RUNNING:
            raise Refusal(errors.TOO_MANY, f"a sandbox runs at most {MAX_RUNNING} commands at once")
        account, argv = self._accounts.find(user), rest[: int(count)]
        variables = self._trust.variables + account.variables + rest[int(count) :]
        if int(flags) & protocol.SHELL:
            argv = shell_argv(argv[0])
        outputs = Outputs(self._loop, self._budget) if size else self._next_outputs()
        command = Command(
            self._loop,
            outputs.streams,
            self._cgroups,
            fingerprint,
            [command_id, account.name, note, *argv],
            self.exits.tell,
        )
        command.until_output_ends = bool(int(flags) & protocol.UNTIL_OUTPUT_ENDS)
        command.on_end = partial(self._remember, command_id)
        cwd = cwd and account.absolute(cwd, int(flags))
        self._cgroups.make_room()
        try:
            given = None if int(flags) & protocol.OPEN_INPUT else stdin
            pid, input_fd = spawn(account, argv, cwd, variables, given, size, outputs)
        except CannotExecute as failure:
            self._use_up(outputs, account)
            stream = command.streams[protocol.STDOUT if size else protocol.STDERR]
            stream.append(f"{failure.message}\n".encode())
            command.end(protocol.EXITED, failure.exit_code)
        else:
            self._use_up(outputs, account)
            command.tree = self._cgroups.claim()
            self._running[pid] = command
            command.pid = pid
            if input_fd is not None:
                command.input = Input(self._loop, input_fd, is_terminal=bool(size))
            if int(flags) & protocol.KEEP_AWAKE:
                self._wakefulness.hold(pid)
            if timeout_s:
                self._loop.call_later(float(timeout_s), command.time_out)
        self._known[command_id] = command
        return command

    def _remember(self, command_id: bytes) -> None:
        self._ended.append(command_id)
        if len(self._ended) > MAX_REMEMBERED:
            for stream in self._known.pop(self._ended.popleft()).streams:
                stream.trim(0)
