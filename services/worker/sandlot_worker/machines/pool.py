"""The warm pool: clones that are restored, rehearsed and paused."""

import asyncio
from collections import deque
from collections.abc import Callable

import structlog
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from sandlot_shared.sizes import Size
from sandlot_worker.machines.bases import Bases
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.rehearsal import rehearse

# Part of a start runs in this process, at its priority. That part lets the create that emptied
# the place go first, with its first command.
_HOLD_OFF_S = 0.1
_PATIENCE_S = 4

log = structlog.get_logger()


class Pool:
    def __init__(self, bases: Bases, on_change: Callable[[], None]) -> None:
        self._bases = bases
        self._on_change = on_change
        self._size = Size()
        self._count = 0
        self._ready: deque[Machine] = deque()
        self._disposals: set[asyncio.Task[None]] = set()
        self._short = asyncio.Event()
        self._refill = asyncio.create_task(self._keep_full())

    def __len__(self) -> int:
        return len(self._ready)

    def set_target(self, size: Size, count: int) -> None:
        self._size, self._count = size, count
        while self._ready and (len(self._ready) > count or self._ready[-1].size != size):
            self._drop(self._ready[-1])
        self._short.set()

    def take(self, size: Size) -> Machine | None:
        if size != self._size or not self._ready:
            return None
        machine = self._ready.popleft()
        self._short.set()
        # Not from here: the caller is in a hurry, and must get its machine whatever happens.
        asyncio.get_running_loop().call_soon(self._on_change)
        return machine

    async def close(self) -> None:
        self._refill.cancel()
        await asyncio.wait([self._refill])
        self.set_target(self._size, 0)
        await asyncio.gather(*self._disposals)

    async def _keep_full(self) -> None:
        while True:
            await self._short.wait()
            self._short.clear()
            await asyncio.sleep(_HOLD_OFF_S)
            while len(self._ready) < self._count:
                await AsyncRetrying(
                    retry=retry_if_exception_type(Exception),
                    wait=wait_exponential(0.25, max=30),
                    before_sleep=_log_failure,
                )(self._add_one)

    async def _add_one(self) -> None:
        if len(self._ready) >= self._count:
            return
        base = await self._bases.ensure(self._size)
        async with self._bases.clone(base, "warm_pool", patience_s=_PATIENCE_S) as machine:
            await rehearse(machine)
            # Paused, it takes no CPU, and the claim has less to do.
            machine.parts.set_background(False)
            machine.parts.cell.network.hold_egress()
        if machine.size != self._size or len(self._ready) >= self._count:
            await machine.destroy()
            return
        self._ready.append(machine)
        machine.ended.add_done_callback(lambda _: self._drop(machine))
        asyncio.get_running_loop().call_soon(self._on_change)

    def _drop(self, machine: Machine) -> None:
        if machine in self._ready:
            self._ready.remove(machine)
            disposal = asyncio.create_task(machine.destroy())
            self._disposals.add(disposal)
            disposal.add_done_callback(self._disposals.discard)
            self._short.set()
            asyncio.get_running_loop().call_soon(self._on_change)


def _log_failure(attempt: RetryCallState) -> None:
    error = attempt.outcome.exception() if attempt.outcome else None
    log.warning("could not refill the warm pool", attempt=attempt.attempt_number, why=str(error))
