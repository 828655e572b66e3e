"""A warm pool: paused clones, so many of each kind."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Mapping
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
        cpus: int = 1,
    ) -> None:
        """Makes a clone on each of `cpus` until the first is taken, and then on half of them."""
        self._clone = clone
        self._on_change = on_change
        self._cpus = self._at_once = cpus
        self._wanted: Mapping[Kind, int] = {}
        # Oldest first.
        self._ready: dict[Machine, Kind] = {}
        self._coming = Counter[Kind]()
        # One tenant's failing template must not keep the others' places empty.
        self._resting: set[Kind] = set()
        self._last_rest_s: dict[Kind, float] = {}
        self._disposals: set[asyncio.Task[None]] = set()
        self._short = asyncio.Event()
        self._refilling = asyncio.create_task(self._keep_full())

    def __len__(self) -> int:
        return len(self._ready)

    def set_targets(self, wanted: Mapping[Kind, int]) -> None:
        if wanted != self._wanted:
            self._wanted = wanted
            self._last_rest_s.clear()
            self._drop_surplus()
            self._short.set()

    def take(self, kind: Kind) -> Machine | None:
        machine = next((each for each, its in self._ready.items() if its == kind), None)
        if machine:
            self._at_once = max(1, self._cpus // 2)
            self._remove(machine)
        return machine

    def dispose_of(self, machine: Machine) -> None:
        disposal = asyncio.create_task(machine.destroy())
        self._disposals.add(disposal)
        disposal.add_done_callback(self._disposals.discard)

    async def close(self) -> None:
        self._refilling.cancel()
        await asyncio.wait([self._refilling])
        self.set_targets({})
        await asyncio.gather(*self._disposals)
        if not self._refilling.cancelled():
            self._refilling.result()

    def _count(self, kind: Kind) -> int:
        return list(self._ready.values()).count(kind)

    def _shortest(self) -> list[Kind]:
        """The kinds that need another clone, the one with the fewest first."""
        held = {kind: self._count(kind) + self._coming[kind] for kind in self._wanted}
        short = (kind for kind in held.keys() - self._resting if held[kind] < self._wanted[kind])
        return sorted(short, key=held.__getitem__)

    async def _keep_full(self) -> None:
        async with asyncio.TaskGroup() as refills:
            while True:
                await self._short.wait()
                self._short.clear()
                await asyncio.sleep(_HOLD_OFF_S)
                self._start_refills(refills)

    def _start_refills(self, refills: asyncio.TaskGroup) -> None:
        while self._coming.total() < self._at_once and (short := self._shortest()):
            self._coming[short[0]] += 1
            refills.create_task(self._refill(short[0], refills))

    async def _refill(self, kind: Kind, refills: asyncio.TaskGroup) -> None:
        try:
            self._add(await self._clone(kind), kind)
            self._last_rest_s.pop(kind, None)
        except Exception as error:
            log.warning("could not refill the warm pool", kind=str(kind), why=repr(error))
            self._rest(kind)
        finally:
            self._coming -= Counter([kind])
        # A clone that is canceled may end with an error of its clean-up instead.
        if not self._refilling.cancelling():
            self._start_refills(refills)

    def _rest(self, kind: Kind) -> None:
        def wake() -> None:
            self._resting.discard(kind)
            self._short.set()

        if kind not in self._resting:
            self._resting.add(kind)
            rest_s = min(2 * self._last_rest_s.get(kind, 0), _LONGEST_RETRY_S) or _FIRST_RETRY_S
            self._last_rest_s[kind] = rest_s
            asyncio.get_running_loop().call_later(rest_s, wake)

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
            self.dispose_of(machine)

    def _remove(self, machine: Machine) -> None:
        del self._ready[machine]
        self._short.set()
        # Not from here: a taker is in a hurry, and must get its machine whatever happens.
        asyncio.get_running_loop().call_soon(self._on_change)
