"""How jobs share threads, memory and each other's work."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T = TypeVar("T")

CHUNKS_PER_JOB = 4
_CHUNKS_AT_ONCE = 8
_SMALL_JOB_BYTES = 256 * 2**20
_SMALL_JOBS_AT_ONCE = 4
_LARGE_JOBS_AT_ONCE = 2

# Few, since the allocator keeps an arena for each thread.
_threads = ThreadPoolExecutor(6, "blocking")


class Limits:
    """Memory follows from these, and not from the number of jobs or their size."""

    def __init__(self) -> None:
        self.chunks = asyncio.Semaphore(_CHUNKS_AT_ONCE)
        """First come, first served, so a small job's chunks go between a large one's."""
        self._small = asyncio.Semaphore(_SMALL_JOBS_AT_ONCE)
        self._large = asyncio.Semaphore(_LARGE_JOBS_AT_ONCE)

    def lane(self, size_bytes: int) -> asyncio.Semaphore:
        """Held while a layer's extents are in memory, and never while waiting for another layer."""
        return self._small if size_bytes <= _SMALL_JOB_BYTES else self._large


async def blocking(function: Callable[..., T], *arguments: Any) -> T:
    """Outlasts a cancellation, so that no caller closes a descriptor under a running thread."""
    future = asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.gather(asyncio.shield(future), return_exceptions=True)
        raise


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Raises its first error by itself, and not in a group."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def for_each(items: Iterable[T], step: Callable[[T], Awaitable[None]]) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await step(item)

    async with task_group() as tasks:
        for _ in range(CHUNKS_PER_JOB):
            tasks.create_task(work())


@dataclass
class Meter:
    """A job's progress, with that of the work that it waits for."""

    done_bytes: int = 0
    total_bytes: int = 0
    parts: list["Meter"] = field(default_factory=list)

    def read(self) -> tuple[int, int]:
        readings = [(self.done_bytes, self.total_bytes), *(part.read() for part in self.parts)]
        return sum(done for done, _ in readings), sum(total for _, total in readings)


@dataclass
class _Flight(Generic[T]):
    task: asyncio.Task[T]
    meter: Meter
    waiters: int = 0


class SharedWork(Generic[T]):
    """Callers with the same key share one run, which lasts for as long as any of them waits."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight[T]] = {}

    async def join(
        self, key: Hashable, meter: Meter, work: Callable[[Meter], Coroutine[Any, Any, T]]
    ) -> T:
        flight = self._flights.get(key)
        if flight is None or flight.task.done():
            own = Meter()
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
