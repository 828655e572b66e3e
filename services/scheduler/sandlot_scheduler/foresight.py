"""Reads what a request will need, while its event is on its way through JetStream."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import structlog

T = TypeVar("T")

_LASTS_S = 0.05

log = structlog.get_logger()


class Foresight(Generic[T]):
    """For one sandbox at a time: under load, no CPU is idle while an event travels."""

    def __init__(self, read: Callable[[str], Awaitable[T]], lasts_s: float = _LASTS_S) -> None:
        self._read = read
        self._lasts_s = lasts_s
        self._reading: asyncio.Task[T | None] | None = None
        self._sandbox_id: str | None = None
        self._until = 0.0

    def begin(self, sandbox_id: str) -> None:
        now = asyncio.get_running_loop().time()
        if self._reading is None or (self._reading.done() and now >= self._until):
            self._reading = asyncio.create_task(self._try(sandbox_id))
            self._sandbox_id, self._until = sandbox_id, now + self._lasts_s

    async def take(self, sandbox_id: str) -> T | None:
        """Once. None if the caller must read for itself."""
        until = self._until
        if self._reading is None or sandbox_id != self._sandbox_id:
            return None
        self._sandbox_id, self._until = None, 0
        found = await self._reading
        return found if asyncio.get_running_loop().time() < until else None

    async def _try(self, sandbox_id: str) -> T | None:
        try:
            return await self._read(sandbox_id)
        except Exception as error:
            log.debug("could not read ahead", sandbox_id=sandbox_id, error=repr(error))
            return None
