"""The agent's event loop. asyncio would cost an emulated CPU milliseconds for each command."""

import select
import sys
import time
from collections.abc import Callable

# epoll takes its timeout as 32 bits of milliseconds.
_LONGEST_WAIT_S = 24 * 3600.0


class Loop:
    """With no timer set, it sleeps until a descriptor is ready."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._timers: dict[Callable[[], None], float] = {}

    def watch(self, fd: int, events: int, handler: Callable[[int], None]) -> None:
        """A handler must bear a false alarm: a descriptor's number can be reused in one turn."""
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
        self._timers[callback] = time.monotonic() + delay_s

    def cancel(self, callback: Callable[[], None]) -> None:
        self._timers.pop(callback, None)

    def run(self) -> None:
        while True:
            try:
                self._turn()
            except Exception:
                # If process 1 ends, the kernel panics.
                sys.excepthook(*sys.exc_info())

    def _turn(self) -> None:
        wait_s = -1.0
        if self._timers:
            wait_s = min(max(min(self._timers.values()) - time.monotonic(), 0), _LONGEST_WAIT_S)
        for fd, events in self._epoll.poll(wait_s, 32):
            if handler := self._handlers.get(fd):
                handler(events)
        if self._timers:
            now = time.monotonic()
            for callback in [callback for callback, due in self._timers.items() if due <= now]:
                if self._timers.pop(callback, None) is not None:
                    callback()
