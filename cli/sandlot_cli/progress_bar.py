"""A bar for long transfers, drawn on standard error if that is a terminal."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sandlot import TransferProgress
from sandlot.options import OnProgress
from sandlot_cli.output import size

_CELLS = 24
_CLEAR_LINE = "\r\x1b[K"
_VERBS = {"store": "Storing", "fetch": "Fetching", "upload": "Sending", "download": "Receiving"}
_REDRAW_S = 0.2


@contextmanager
def progress_bar() -> Iterator[OnProgress | None]:
    """Yields the SDK's `on_progress` callback.

    Without a terminal it yields None, which spares the SDK its polling.
    """
    drawn, due_at = False, time.monotonic() + _REDRAW_S

    def draw(progress: TransferProgress) -> None:
        nonlocal drawn, due_at
        # Uploads and downloads report every chunk, so throttle them. The server throttles the rest.
        if progress.direction in ("upload", "download") and time.monotonic() < due_at:
            return
        drawn, due_at = True, time.monotonic() + _REDRAW_S
        # A line that wraps cannot be drawn over.
        _redraw(_line(progress)[: shutil.get_terminal_size().columns - 1])

    try:
        yield draw if sys.stderr.isatty() else None
    finally:
        if drawn:
            _redraw("")


def _line(progress: TransferProgress) -> str:
    share = min(progress.done_bytes / max(progress.total_bytes, 1), 1)
    verb, bar = _VERBS.get(progress.direction, "Moving"), "#" * int(share * _CELLS)
    if not progress.total_bytes:
        return f"{verb} {size(progress.done_bytes)}"
    amounts = f"{size(progress.done_bytes)} of {size(progress.total_bytes)}"
    return f"{verb} [{bar:-<{_CELLS}}] {share:4.0%}  {amounts}"


def _redraw(line: str) -> None:
    print(f"{_CLEAR_LINE}{line}", end="", file=sys.stderr, flush=True)
