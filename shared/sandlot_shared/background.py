"""Work that nobody waits for."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

# By then a quick operation has been answered, and so has a short command that followed it.
_AFTERWARDS_S = 0.05


def afterwards(step: Callable[[], object]) -> None:
    """Keeps it out of the way of the operation at hand. A stop meanwhile drops `step`."""
    asyncio.get_running_loop().call_later(_AFTERWARDS_S, step)


def abandon(work: asyncio.Future[Any]) -> None:
    """Cancels it, and keeps asyncio from logging an error that it has raised or yet raises."""
    if work.cancel():
        work.add_done_callback(abandon)
    elif not work.cancelled():
        work.exception()


class Background:
    """Holds each task until it ends: the loop's own reference is weak."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
