"""Collects a build's output into events of bounded size."""

import asyncio
import codecs
from collections.abc import Callable

from sandlot_shared.domain.events import BuildOutput

_EVENT_CHARACTERS = 4000
_TAIL_CHARACTERS = 1500
_GATHER_S = 0.25


class BuildLog:
    def __init__(self, emit: Callable[[BuildOutput], None]) -> None:
        # The end of the current step's output, for an error message.
        self.tail = ""
        self._emit = emit
        self._unsent = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._timer: asyncio.TimerHandle | None = None

    def write_line(self, line: str) -> None:
        """Writes a line of the builder's own, and starts a new `tail`."""
        self.write(("" if self.tail[-1:] in "\n" else "\n").encode() + f"{line}\n".encode())
        self.tail = ""

    def set_tail(self, output: str) -> None:
        """Chooses the output that an error message shows."""
        self.tail = output.replace("\0", "")[-_TAIL_CHARACTERS:]

    def write(self, data: bytes) -> None:
        # PostgreSQL cannot store NUL.
        text = self._decoder.decode(data).replace("\0", "")
        self._unsent += text
        self.tail = (self.tail + text)[-_TAIL_CHARACTERS:]
        if len(self._unsent) >= _EVENT_CHARACTERS:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        text, self._unsent, self._timer = self._unsent, "", None
        for start in range(0, len(text), _EVENT_CHARACTERS):
            self._emit(BuildOutput(text[start : start + _EVENT_CHARACTERS]))
