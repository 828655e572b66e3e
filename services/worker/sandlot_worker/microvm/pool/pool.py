"""A warm pool: keeps a target number of paused clones of each kind, and refills it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Generic, TypeVar

import structlog

from sandlot_worker.microvm.machine import Machine

Kind = TypeVar("Kind", bound=Hashable)

# A clone's VMM runs at background priority, but this process sets it up at its own. The delay
# keeps that work from competing with the create that took a clone, and its first command.
_REFILL_DELAY_S = 0.1
_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 30

log = structlog.get_logger()


class Pool(Generic[Kind]):
    def __init__(
        self,
        clone: Callable[[Kind], Awaitable[Machine]],
        on_change: Callable[[], None] = lambda: None,
        cpus: int = 1,
        min_starting: int = 1,
    ) -> None:
        """Starts `cpus` clones at a time until the first is taken.

        After that it starts half as many, but no fewer than `min_starting`.
        """
        self._clone = clone
        self._on_change = on_change
        self._max_starting = cpus
        self._max_starting_in_use = max(min_starting, cpus // 2)
        self._targets: Mapping[Kind, int] = {}
        # Oldest first.
        self._ready: dict[Machine, Kind] = {}
        self._starting = Counter[Kind]()
        # Each kind backs off alone, so that a failing template cannot starve the others.
        self._backing_off: set[Kind] = set()
        self._last_backoff_s: dict[Kind, float] = {}
        self._destroying: set[asyncio.Task[None]] = set()
        self._needs_refill = asyncio.Event()
        self._refilling = asyncio.create_task(self._keep_full())

    def __len__(self) -> int:
        return len(self._ready)

    def ready_kinds(self) -> set[Kind]:
        return set(self._ready.values())

    def set_targets(self, targets: Mapping[Kind, int]) -> None:
        if targets != self._targets:
            self._targets = targets
            self._last_backoff_s.clear()
            self._discard_surplus()
            self._needs_refill.set()

    def take(self, kind: Kind) -> Machine | None:
        machine = next((each for each, its in self._ready.items() if its == kind), None)
        if machine:
            self._max_starting = self._max_starting_in_use
            self._remove(machine)
        return machine

    async def close(self) -> None:
        self._refilling.cancel()
        await asyncio.wait([self._refilling])
        self.set_targets({})
        await asyncio.gather(*self._destroying)
        if not self._refilling.cancelled():
            self._refilling.result()

    def _count(self, kind: Kind) -> int:
        return list(self._ready.values()).count(kind)

    def _below_target(self) -> list[Kind]:
        """The kinds that need another clone, the one with the fewest first."""
        held = {kind: self._count(kind) + self._starting[kind] for kind in self._targets}
        eligible = held.keys() - self._backing_off
        return sorted((k for k in eligible if held[k] < self._targets[k]), key=held.__getitem__)

    async def _keep_full(self) -> None:
        async with asyncio.TaskGroup() as refills:
            while True:
                await self._needs_refill.wait()
                self._needs_refill.clear()
                await asyncio.sleep(_REFILL_DELAY_S)
                self._start_refills(refills)

    def _start_refills(self, refills: asyncio.TaskGroup) -> None:
        while self._starting.total() < self._max_starting and (kinds := self._below_target()):
            self._starting[kinds[0]] += 1
            refills.create_task(self._refill(kinds[0], refills))

    async def _refill(self, kind: Kind, refills: asyncio.TaskGroup) -> None:
        try:
            self._add(await self._clone(kind), kind)
            self._last_backoff_s.pop(kind, None)
        except Exception as error:
            log.warning("could not refill the warm pool", kind=str(kind), why=repr(error))
            self._back_off(kind)
        finally:
            self._starting -= Counter([kind])
        # A canceled start can raise its clean-up's error in place of the cancellation, and so
        # arrive here while the pool is closing.
        if not self._refilling.cancelling():
            self._start_refills(refills)

    def _back_off(self, kind: Kind) -> None:
        def retry() -> None:
            self._backing_off.discard(kind)
            self._needs_refill.set()

        if kind not in self._backing_off:
            self._backing_off.add(kind)
            doubled_s = 2 * self._last_backoff_s.get(kind, 0)
            self._last_backoff_s[kind] = min(doubled_s, _MAX_BACKOFF_S) or _FIRST_BACKOFF_S
            asyncio.get_running_loop().call_later(self._last_backoff_s[kind], retry)

    def _add(self, machine: Machine, kind: Kind) -> None:
        self._ready[machine] = kind
        machine.ended.add_done_callback(lambda _: self._discard(machine))
        self._discard_surplus()
        asyncio.get_running_loop().call_soon(self._on_change)

    def _discard_surplus(self) -> None:
        for machine, kind in reversed(list(self._ready.items())):
            if self._count(kind) > self._targets.get(kind, 0):
                self._discard(machine)

    def _discard(self, machine: Machine) -> None:
        if machine in self._ready:
            self._remove(machine)
            self._destroying.add(task := asyncio.create_task(machine.destroy()))
            task.add_done_callback(self._destroying.discard)

    def _remove(self, machine: Machine) -> None:
        del self._ready[machine]
        self._needs_refill.set()
        # Deferred, so that a slow or failing callback cannot keep `take` from returning.
        asyncio.get_running_loop().call_soon(self._on_change)
