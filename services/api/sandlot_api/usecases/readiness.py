"""Asks whether this region's scheduler can work."""

import asyncio

import nats.errors

from sandlot_shared.bus.connection import Bus
from sandlot_shared.domain.errors import Code, RequestError

_TIMEOUT_S = 2


class SchedulerProbe:
    """Requests that come together share one ping, since a scheduler answers pings in turn."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._ping: asyncio.Task[str | None] | None = None

    async def require(self, tries: int = 1) -> None:
        trouble: str | None = None
        for _ in range(tries):
            if self._ping is None or self._ping.done():
                self._ping = asyncio.create_task(self._trouble())
            if (trouble := await asyncio.shield(self._ping)) is None:
                return
        raise RequestError(Code.UNAVAILABLE, str(trouble))

    async def _trouble(self) -> str | None:
        try:
            answer = await self._bus.client.request(self._bus.subjects.ping, timeout=_TIMEOUT_S)
        except nats.errors.Error:
            return "no scheduler is answering on the bus"
        return f"the scheduler cannot work: {answer.data.decode()}" if answer.data else None
