"""Warm pools of templates: paused clones of the layers that are on the shelf."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import structlog

from sandlot_shared.retries import Routine
from sandlot_worker.machines.machine import Machine

# So that the create that emptied a place goes first.
_HOLD_OFF_S = 0.1
_RETRY_S = 30

log = structlog.get_logger()


class TemplatePools:
    def __init__(self, clone: Callable[[str], Awaitable[Machine]]) -> None:
        self._clone = clone
        self._wanted: Mapping[str, int] = {}
        self._ready: list[tuple[str, Machine]] = []
        self._filling = Routine("filling templates' pools", self._fill, period_s=_RETRY_S)
        self._task = asyncio.create_task(self._filling.run())

    def set_targets(self, wanted: Mapping[str, int]) -> None:
        if wanted != self._wanted or any(machine.ended.done() for _, machine in self._ready):
            self._wanted = wanted
            self._filling.nudge()

    def take(self, layer_id: str) -> Machine | None:
        for entry in self._ready:
            if entry[0] == layer_id and not entry[1].ended.done():
                self._ready.remove(entry)
                self._filling.nudge()
                return entry[1]
        return None

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await asyncio.gather(*(machine.destroy() for _, machine in self._ready))

    def _count(self, layer_id: str) -> int:
        return sum(each == layer_id for each, _ in self._ready)

    async def _fill(self) -> None:
        await asyncio.sleep(_HOLD_OFF_S)
        for entry in self._ready[:]:
            surplus = self._count(entry[0]) > self._wanted.get(entry[0], 0)
            if entry in self._ready and (surplus or entry[1].ended.done()):
                self._ready.remove(entry)
                await entry[1].destroy()
        failed: set[str] = set()
        while short := [
            key for key in self._wanted.keys() - failed if self._count(key) < self._wanted[key]
        ]:
            layer_id = min(short, key=self._count)
            try:
                self._ready.append((layer_id, await self._clone(layer_id)))
            except Exception as error:
                # One tenant's template must not keep the other pools empty.
                failed.add(layer_id)
                log.warning("could not fill a template's pool", layer=layer_id, why=repr(error))
