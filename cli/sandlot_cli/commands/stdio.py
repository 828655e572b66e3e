"""Makes a command in a sandbox behave like a local one: output, input, signals and exit code."""

import os
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from sandlot import Command, CommandResult, ConflictError, OutputStream, SandlotError, TerminalSize
from sandlot_cli.commands.policy import explain_denials
from sandlot_cli.errors import OWN_FAILURE, CliError
from sandlot_cli.interrupts import interrupt, on_interrupt
from sandlot_cli.output import print_json, warn

TIMED_OUT = 124
_KILLED = 128 + signal.SIGKILL
JSON_FIELDS = (
    *("id", "outcome", "exit_code", "stdout", "stderr"),
    *("truncated", "output_open", "denied"),
)
_READ_BYTES = 256 * 1024


def stream_command(
    output: OutputStream,
    remedy_for_denials: str,
    *,
    json: bool = False,
    interactive: bool = False,
    terminal: bool = False,
    started_here: bool = True,
) -> int:
    """Prints the output of a stream that has started, and returns the code to exit with."""
    with raw_terminal(output.command) if terminal and interactive else nullcontext():
        if interactive:
            pass_input(output.command, started_here=started_here)
        _print_output(output, json)
    if output.exit_code != 0:
        explain_denials(output.denied, remedy_for_denials)
    return exit_code_of(output)


def add_to_policy(sandbox: str) -> str:
    return f"to let it through, run: sandlot network {sandbox} --add {{}}"


def _print_output(output: OutputStream, json: bool) -> None:
    if json:
        result = output.result()
        print_json({name: getattr(result, name) for name in JSON_FIELDS})
    else:
        has_gap = False
        for piece in output:
            target = sys.stdout if piece.stream == "stdout" else sys.stderr
            _write_all(target.fileno(), piece.data)
            if piece.lost_bytes:
                has_gap = True
                warn(f"{piece.lost_bytes} bytes of {piece.stream} were lost before they were read")
        if output.truncated and not has_gap:
            warn("the sandbox no longer has this command's output")
        if output.output_open:
            warn("a background process still holds the output, and what it writes is dropped")


def forward_interrupts(command: Command) -> None:
    """The first signal goes to the command. A second one gives up on it."""

    def send(number: int) -> None:
        try:
            command.signal(number)
        except SandlotError as error:
            warn(f"cannot signal the command: {error.message}")

    def forward(number: int) -> None:
        on_interrupt(interrupt)
        # Send from a thread: the signal may arrive while the connection pool's lock is held.
        threading.Thread(target=send, args=(number,), daemon=True).start()

    on_interrupt(forward)


def exit_code_of(output: OutputStream | CommandResult) -> int:
    if output.outcome == "timed_out":
        warn("the command timed out")
        return TIMED_OUT
    if output.outcome == "out_of_memory":
        warn(
            "the command ran out of memory; give a new sandbox more with --memory-mib, or a "
            "running one with `sandlot resize SANDBOX --memory-mib N --restart`"
        )
        return output.exit_code or _KILLED
    if output.exit_code is None:
        raise CliError("the sandbox was lost while the command ran; `sandlot events` says why")
    # Fail if output was lost, so that a pipeline does not mistake it for complete.
    return output.exit_code or (OWN_FAILURE if output.truncated else 0)


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            # Some parents, Node.js among them, leave the pipe that we share non-blocking.
            select.select([], [descriptor], [])


def terminal_size() -> TerminalSize:
    for stream in (sys.stdin, sys.stdout):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(stream.fileno())
            return TerminalSize(columns or 80, rows or 24)
    return TerminalSize()


def pass_input(command: Command, *, started_here: bool) -> None:
    """Forwards standard input to the command, in a thread.

    If that fails, the command is killed, but only if this process started it.
    """

    def run() -> None:
        try:
            while data := _read(sys.stdin.fileno()):
                _retry_while_paused(partial(command.write, data))
            if started_here or not sys.stdin.isatty():
                _retry_while_paused(command.close_input)
        except ConflictError:
            pass  # The command has closed its input, or has ended.
        except (SandlotError, OSError) as error:
            if not started_here:
                warn(f"cannot pass input on: {error}")
                return
            # Otherwise the command would wait forever, or treat partial input as complete.
            warn(f"cannot pass input on, so the command is killed: {error}")
            with suppress(SandlotError):
                command.kill()

    _in_background(run)


@contextmanager
def raw_terminal(command: Command) -> Iterator[None]:
    """Puts the local terminal in raw mode, so that every key, Ctrl-C too, goes to the command."""
    if not sys.stdin.isatty():
        yield
        return

    def resize() -> None:
        with suppress(SandlotError):
            command.resize(terminal_size())

    before = termios.tcgetattr(sys.stdin)
    # Send from a thread: the signal may arrive while the connection pool's lock is held.
    signal.signal(signal.SIGWINCH, lambda *_: _in_background(resize))
    _in_background(resize)
    try:
        tty.setraw(sys.stdin, termios.TCSANOW)
        yield
    finally:
        signal.signal(signal.SIGWINCH, signal.SIG_DFL)
        with suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _retry_while_paused(send: Callable[[], None]) -> None:
    """Retries while the sandbox is paused, just as reading the command's output waits."""
    while True:
        try:
            return send()
        except ConflictError as error:
            if error.code != "wrong_state":
                raise
            threading.Event().wait(0.5)


def _read(descriptor: int) -> bytes:
    while True:
        try:
            return os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            select.select([descriptor], [], [])


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()
