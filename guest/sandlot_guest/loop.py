"""The agent's event loop. asyncio would cost an emulated CPU milliseconds for each command."""

import select
import sys
import time
from collections.abc import Callable

# While a timer is set, the loop sleeps for this share of the remaining time, within these bounds. A
# pause of the VM can therefore take at most one such step off a timer.
_STEP_SHARE = 0.02
_SHORTEST_STEP_S, _LONGEST_STEP_S = 0.05, 1.0
_TOLERATED_LAG_S = 0.05


class Loop:
    """An epoll loop with timers. With no timer set, it sleeps until a descriptor is ready.

    Timers count only the time in which the VM runs. The guest's monotonic clock keeps going while
    Firecracker has paused the VM, and a notice from the host would arrive after the timers had
    fired. So the loop sleeps in short steps, and counts no step as longer than it was planned.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._timers: dict[Callable[[], None], float] = {}
        self._run_s = self._step_s = 0.0
        self._counted_at = time.monotonic()

    def watch(self, fd: int, events: int, handler: Callable[[int], None]) -> None:
        """Handlers must tolerate spurious calls: a descriptor can be reused within a turn."""
        if fd in self._handlers:
            self._epoll.modify(fd, events)
        else:
            self._epoll.register(fd, events)
        self._handlers[fd] = handler

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> None:
        """A callback has one timer at most: setting it again moves it."""
        self._timers[callback] = self._now() + delay_s

    def cancel(self, callback: Callable[[], None]) -> None:
        self._timers.pop(callback, None)

    def run(self) -> None:
        while True:
            try:
                self._turn()
            except Exception:
                # If process 1 ends, the kernel panics.
                sys.excepthook(*sys.exc_info())

    def _now(self) -> float:
        earlier, self._counted_at = self._counted_at, time.monotonic()
        self._run_s += min(self._counted_at - earlier, self._step_s + _TOLERATED_LAG_S)
        return self._run_s

    def _turn(self) -> None:
        wait_s = -1.0
        if self._timers:
            left_s = max(min(self._timers.values()) - self._now(), 0)
            usual_s = min(max(left_s * _STEP_SHARE, _SHORTEST_STEP_S), _LONGEST_STEP_S)
            wait_s = self._step_s = min(usual_s, left_s)
        for fd, events in self._epoll.poll(wait_s, 32):
            if handler := self._handlers.get(fd):
                handler(events)
        if self._timers:
            now = self._now()
            for callback in [callback for callback, due in self._timers.items() if due <= now]:
                if self._timers.pop(callback, None) is not None:
                    callback()
