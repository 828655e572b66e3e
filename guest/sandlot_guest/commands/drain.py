"""Decides how long a command's exit waits for the children that still hold its output.

`exec > >(tee log)` leaves a child that has yet to write the last lines, while `sleep 300 &` leaves
one that will never write. On a busy host a fixed delay cannot tell them apart, so the wait goes on
while a child uses the CPU or the disk, up to a limit.
"""

from collections.abc import Callable

from sandlot_guest.cgroups import ProcessTree
from sandlot_guest.commands.output import Stream
from sandlot_guest.loop import Loop

_POLL_S = 0.1
_IDLE_POLLS = 2
_MAX_BUSY_POLLS = 20
# The overall limit. It also counts the polls during which a slow reader blocked the children.
_MAX_POLLS = 600


class Drain:
    """Polls a command's children, and calls `give_up` once they are idle or time is up."""

    def __init__(
        self,
        loop: Loop,
        tree: ProcessTree,
        streams: tuple[Stream, Stream],
        give_up: Callable[[], None],
    ) -> None:
        self._loop, self._tree, self._streams, self._give_up = loop, tree, streams, give_up
        self._polls = self._unheld_polls = self._idle_polls = 0
        self._progress = self._measure()
        loop.call_later(_POLL_S, self._poll)

    def cancel(self) -> None:
        self._loop.cancel(self._poll)

    def _measure(self) -> tuple[int, ...]:
        return self._tree.cpu_time_us(), *(stream.end for stream in self._streams)

    def _poll(self) -> None:
        earlier, self._progress = self._progress, self._measure()
        is_held = any(stream.is_held for stream in self._streams)
        is_busy = is_held or self._progress != earlier or self._tree.has_work_pending()
        self._polls += 1
        self._unheld_polls += not is_held
        self._idle_polls = 0 if is_busy else self._idle_polls + 1
        if (
            self._idle_polls == _IDLE_POLLS
            or self._unheld_polls == _MAX_BUSY_POLLS
            or self._polls == _MAX_POLLS
        ):
            self._give_up()
        else:
            self._loop.call_later(_POLL_S, self._poll)
