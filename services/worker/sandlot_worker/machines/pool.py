"""A warm pool: paused clones, so many of each kind."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

import structlog

from sandlot_worker.machines.machine import Machine

Kind = TypeVar("Kind", bound=Hashable)

# Part of a start runs in this process, at its priority. That part lets the create that emptied
# the place go first, with its first command.
_HOLD_OFF_S = 0.1
_FIRST_RETRY_S = 0.25
_LONGEST_RETRY_S = 30

log = structlog.get_logger()


class Pool(Generic[Kind]):
    def __init__(
        self,
        clone: Callable[[Kind], Awaitable[Machine]],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._clone = clone
        self._on_change = on_change
        self._wanted: Mapping[Kind, int] = {}
        # Oldest first.
        self._ready: dict[Machine, Kind] = {}
        self._disposals: set[asyncio.Task[None]] = set()
        self._short = asyncio.Event()
        self._refill = asyncio.create_task(self._keep_full())

    def __len__(self) -> int:
        return len(self._ready)

    def set_targets(self, wanted: Mapping[Kind, int]) -> None:
        if wanted != self._wanted:
            self._wanted = wanted
            self._drop_surplus()
            self._short.set()

    def take(self, kind: Kind) -> Machine | None:
        machine = next((each for each, its in self._ready.items() if its == kind), None)
        if machine:
            self._remove(machine)
        return machine

    async def close(self) -> None:
        self._refill.cancel()
        await asyncio.wait([self._refill])
        self.set_targets({})
        await asyncio.gather(*self._disposals)

    def _count(self, kind: Kind) -> int:
        return list(self._ready.values()).count(kind)

    async def _keep_full(self) -> None:
        retry_s: float | None = None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(retry_s):
                    await self._short.wait()
            self._short.clear()
            await asyncio.sleep(_HOLD_OFF_S)
            if await self._fill():
                retry_s = None
            else:
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S) if retry_s else _FIRST_RETRY_S

    async def _fill(self) -> bool:
        """Whether all went well. One tenant's template must not keep the others' places empty."""
        failed: set[Kind] = set()
        while short := [
            kind for kind in self._wanted.keys() - failed if self._count(kind) < self._wanted[kind]
        ]:
            kind = min(short, key=self._count)
            try:
                self._add(await self._clone(kind), kind)
            except Exception as error:
                failed.add(kind)
                log.warning("could not refill the warm pool", kind=str(kind), why=repr(error))
        return not failed

    def _add(self, machine: Machine, kind: Kind) -> None:
        self._ready[machine] = kind
        machine.ended.add_done_callback(lambda _: self._drop(machine))
        self._drop_surplus()
        asyncio.get_running_loop().call_soon(self._on_change)

    def _drop_surplus(self) -> None:
        for machine, kind in reversed(list(self._ready.items())):
            if self._count(kind) > self._wanted.get(kind, 0):
                self._drop(machine)

    def _drop(self, machine: Machine) -> None:
        if machine in self._ready:
            self._remove(machine)
            disposal = asyncio.create_task(machine.destroy())
            self._disposals.add(disposal)
            disposal.add_done_callback(self._disposals.discard)

    def _remove(self, machine: Machine) -> None:
        del self._ready[machine]
        self._short.set()
        # Not from here: a taker is in a hurry, and must get its machine whatever happens.
        asyncio.get_running_loop().call_soon(self._on_change)
