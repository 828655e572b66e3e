"""Helpers for tasks whose result nobody awaits."""

import asyncio
from collections.abc import Coroutine
from typing import Any


def abandon(work: asyncio.Future[Any]) -> None:
    """Cancels the task, and keeps asyncio from logging its exception as never retrieved."""
    if work.cancel():
        work.add_done_callback(abandon)
    elif not work.cancelled():
        work.exception()


class Background:
    """Keeps a reference to each task until it ends, since the event loop's is only weak."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
