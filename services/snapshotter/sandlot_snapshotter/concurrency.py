"""How jobs share threads, memory and each other's work."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Scale with the CPUs: a large host has many sandboxes to store at shutdown, and little time.
SCALE = min(max(len(os.sched_getaffinity(0)) // 8, 1), 8)
# Fewer than all, so that a job whose requests hang leaves some for the others.
CHUNKS_PER_JOB = 6
_CHUNKS_AT_ONCE = 8 * SCALE
# More, since a download mostly waits for the store, and holds one copy of its chunk meanwhile.
DOWNLOADS_AT_ONCE = 16 * SCALE
_SMALL_JOB_BYTES = 256 * 2**20
_SMALL_JOBS_AT_ONCE = 4 * SCALE
_LARGE_JOBS_AT_ONCE = 2 * SCALE

# Few threads, because each holds a few copies of a chunk while it works.
_threads = ThreadPoolExecutor(6 * SCALE, "blocking")


class Limits:
    """Bounds the snapshotter's memory, however many jobs there are and however large."""

    def __init__(self) -> None:
        self.chunks = asyncio.Semaphore(_CHUNKS_AT_ONCE)
        """First come, first served, so a small job's chunks go between a large one's."""
        self.downloads = asyncio.Semaphore(DOWNLOADS_AT_ONCE)
        """The same for the chunks of fetches."""
        self._small = asyncio.Semaphore(_SMALL_JOBS_AT_ONCE)
        self._large = asyncio.Semaphore(_LARGE_JOBS_AT_ONCE)

    def job_slot(self, size_bytes: int) -> asyncio.Semaphore:
        """Hold this while a layer's extents are in memory.

        Never hold it while waiting for another layer, which could deadlock.
        """
        return self._small if size_bytes <= _SMALL_JOB_BYTES else self._large


async def run_in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Waits for the thread even if canceled, so no caller closes a descriptor in use."""
    future = asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.gather(asyncio.shield(future), return_exceptions=True)
        raise


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first error directly instead of an `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def for_each(
    items: Iterable[T], step: Callable[[T], Awaitable[None]], at_once: int = CHUNKS_PER_JOB
) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await step(item)

    async with task_group() as tasks:
        for _ in range(at_once):
            tasks.create_task(work())


@dataclass
class ProgressMeter:
    """A job's progress, including that of the work that it waits for."""

    done_bytes: int = 0
    total_bytes: int = 0
    parts: list["ProgressMeter"] = field(default_factory=list)

    def read(self) -> tuple[int, int]:
        readings = [(self.done_bytes, self.total_bytes), *(part.read() for part in self.parts)]
        return sum(done for done, _ in readings), sum(total for _, total in readings)


@dataclass
class _Flight(Generic[T]):
    task: asyncio.Task[T]
    meter: ProgressMeter
    waiters: int = 0


class SingleFlight(Generic[T]):
    """Callers with the same key share one run, which lasts for as long as any of them waits."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight[T]] = {}

    async def join(
        self,
        key: Hashable,
        meter: ProgressMeter,
        work: Callable[[ProgressMeter], Coroutine[Any, Any, T]],
    ) -> T:
        flight = self._flights.get(key)
        if flight is None or flight.task.done():
            own = ProgressMeter()
            flight = self._flights[key] = _Flight(asyncio.create_task(work(own)), own)
        meter.parts.append(flight.meter)
        flight.waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                if self._flights.get(key) is flight:
                    del self._flights[key]
                if flight.task.cancel():
                    await asyncio.gather(asyncio.shield(flight.task), return_exceptions=True)
