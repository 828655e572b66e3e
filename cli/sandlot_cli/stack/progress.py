"""Prints progress as plain lines on standard error, which suit both a terminal and a log."""

import sys
import time
from contextlib import suppress


class Progress:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self._last = ""

    def step(self, text: str) -> None:
        if text != self._last:
            self._last = text
            # A terminal that has hung up must not end the work that is being reported.
            with suppress(OSError):
                print(f"[{time.monotonic() - self._started:4.0f} s] {text}", file=sys.stderr)
