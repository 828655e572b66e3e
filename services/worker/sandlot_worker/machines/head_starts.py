"""Wakes a pool's clone for a sandbox while its placement is still being recorded."""

import asyncio
from typing import NamedTuple

from sandlot_shared.background import abandon
from sandlot_shared.sizes import Size
from sandlot_worker.machines.claiming import from_pool
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.pool import Pool

_WAITS_FOR_ORDER_S = 1.0


class _Woken(NamedTuple):
    clone: Machine
    waking: asyncio.Task[None]
    expiry: asyncio.TimerHandle


class HeadStarts:
    """A clone is nobody's until it is claimed, so a crash leaves only a leftover.

    One that is never claimed is destroyed: it bears the name of a sandbox that is not the next's.
    """

    def __init__(self, pool: Pool[Size]) -> None:
        self._pool = pool
        self._woken: dict[str, _Woken] = {}

    def give(self, sandbox_id: str) -> None:
        if sandbox_id not in self._woken and (clone := self._pool.take(Size())):
            loop = asyncio.get_running_loop()
            waking = loop.create_task(clone.run_and_prepare(sandbox_id))
            expiry = loop.call_later(_WAITS_FOR_ORDER_S, self._give_up, sandbox_id)
            self._woken[sandbox_id] = _Woken(clone, waking, expiry)

    async def claim(self, sandbox_id: str, size: Size, instance: str) -> Machine | None:
        if size != Size() or (woken := self._woken.pop(sandbox_id, None)) is None:
            return None
        woken.expiry.cancel()
        return await from_pool(woken.clone, sandbox_id, instance, woken.waking)

    def give_up_all(self) -> None:
        for sandbox_id in list(self._woken):
            self._give_up(sandbox_id)

    def _give_up(self, sandbox_id: str) -> None:
        clone, waking, expiry = self._woken.pop(sandbox_id)
        expiry.cancel()
        abandon(waking)
        self._pool.dispose_of(clone)
