"""Turns the signals that end a program into an exception, so that clean-up runs."""

import signal
from collections.abc import Callable
from types import FrameType

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def on_interrupt(react: Callable[[int], None]) -> None:
    def handle(number: int, _: FrameType | None) -> None:
        react(number)

    for number in _ENDING_SIGNALS:
        # A signal that the parent process ignores, as nohup does SIGHUP, stays ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)


def ignore_interrupts() -> None:
    on_interrupt(lambda _: None)


def interrupt(number: int) -> None:
    """Raises once: an impatient second Ctrl-C must not cut the clean-up short."""
    ignore_interrupts()
    raise Interrupted(number)
