"""Joins our standard input, and our terminal, to a command's."""

import os
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from sandlot import Command, ConflictError, SandlotError, TerminalSize
from sandlot_cli.output import warn

_READ_BYTES = 256 * 1024


def own_size() -> TerminalSize:
    for stream in (sys.stdin, sys.stdout):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(stream.fileno())
            return TerminalSize(columns or 80, rows or 24)
    return TerminalSize()


def pass_input(command: Command, *, is_ours: bool) -> None:
    """A command that we only attached to is never ended from here."""

    def run() -> None:
        try:
            while data := _read(sys.stdin.fileno()):
                _past_pause(partial(command.write, data))
            if is_ours or not sys.stdin.isatty():
                _past_pause(command.close_input)
        except ConflictError:
            pass  # It has closed its input, or ended.
        except (SandlotError, OSError) as error:
            if not is_ours:
                warn(f"cannot pass input on: {error}")
                return
            # Left to itself, it would wait for ever, or take a part for the whole.
            warn(f"cannot pass input on, so the command is killed: {error}")
            with suppress(SandlotError):
                command.kill()

    _in_background(run)


@contextmanager
def as_terminal_of(command: Command) -> Iterator[None]:
    """Meanwhile every key, Ctrl-C too, is the command's."""
    if not sys.stdin.isatty():
        yield
        return

    def resize() -> None:
        with suppress(SandlotError):
            command.resize(own_size())

    before = termios.tcgetattr(sys.stdin)
    # A handler may have cut into the connection pool's lock, so it cannot send by itself.
    signal.signal(signal.SIGWINCH, lambda *_: _in_background(resize))
    _in_background(resize)
    try:
        tty.setraw(sys.stdin, termios.TCSANOW)
        yield
    finally:
        signal.signal(signal.SIGWINCH, signal.SIG_DFL)
        with suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _past_pause(send: Callable[[], None]) -> None:
    """Waits out a pause, as the command's output does."""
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
