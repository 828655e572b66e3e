"""Makes a command in a sandbox look like a local one: its bytes, its signals, its exit code."""

import os
import select
import signal
import sys
import threading
from contextlib import nullcontext

from sandlot import Command, OutputStream, SandlotError
from sandlot_cli.commands.policy import explain_denials
from sandlot_cli.commands.terminal import as_terminal_of, pass_input
from sandlot_cli.errors import OWN_FAILURE, CliError
from sandlot_cli.interrupts import interrupt, on_interrupt
from sandlot_cli.output import print_json, warn

TIMED_OUT = 124
_KILLED = 128 + signal.SIGKILL
_JSON_FIELDS = ("id", "outcome", "exit_code", "stdout", "stderr", "truncated", "denied")


def relay(
    output: OutputStream,
    remedy_for_denials: str,
    *,
    json: bool = False,
    interactive: bool = False,
    terminal: bool = False,
    is_ours: bool = True,
) -> int:
    """Prints the output of a stream that was entered, and returns the code to exit with."""
    with as_terminal_of(output.command) if terminal and interactive else nullcontext():
        if interactive:
            pass_input(output.command, is_ours=is_ours)
        _print_output(output, json)
    if output.exit_code != 0:
        explain_denials(output.denied, remedy_for_denials)
    return _exit_code(output)


def add_to_policy(sandbox: str) -> str:
    return f"to let it through, run: sandlot network {sandbox} --add {{}}"


def _print_output(output: OutputStream, json: bool) -> None:
    if json:
        result = output.result()
        print_json({name: getattr(result, name) for name in _JSON_FIELDS})
    else:
        for piece in output:
            target = sys.stdout if piece.stream == "stdout" else sys.stderr
            _write_all(target.fileno(), piece.data)
            if piece.lost_bytes:
                warn(f"{piece.lost_bytes} bytes of {piece.stream} were lost before they were read")


def forward_interrupts(command: Command) -> None:
    """The first signal goes to the command. A second one gives up on it."""

    def send(number: int) -> None:
        try:
            command.signal(number)
        except SandlotError as error:
            warn(f"cannot signal the command: {error.message}")

    def forward(number: int) -> None:
        on_interrupt(interrupt)
        # A handler may have cut into the connection pool's lock, so it cannot send by itself.
        threading.Thread(target=send, args=(number,), daemon=True).start()

    on_interrupt(forward)


def _exit_code(output: OutputStream) -> int:
    if output.outcome == "timed_out":
        warn("the command timed out")
        return TIMED_OUT
    if output.outcome == "out_of_memory":
        warn("the command ran out of memory; a sandbox gets more with --memory-mib")
        return output.exit_code or _KILLED
    if output.exit_code is None:
        raise CliError("the sandbox was lost while the command ran; `sandlot events` says why")
    # A pipeline must not take output with a hole in it for a success.
    return output.exit_code or (OWN_FAILURE if output.truncated else 0)


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            # Some parents, Node.js among them, leave the pipe that we share non-blocking.
            select.select([], [descriptor], [])
