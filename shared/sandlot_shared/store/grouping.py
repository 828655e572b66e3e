"""Lets concurrent callers share one round trip to PostgreSQL.

Nothing waits for a group to fill. A lone call goes at once, and those that arrive while it is
under way go together when it returns. So groups grow with the load, and no further.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import asyncpg

from sandlot_shared.runtime.background import Background
from sandlot_shared.store.database import OUTAGES, Store
from sandlot_shared.store.pool import DatabaseSilent

T = TypeVar("T")
R = TypeVar("R")

_MAX_MEMBERS = 256
_MAX_BYTES = 1024 * 1024


class _Member(NamedTuple):
    item: Any
    size_bytes: int
    result: asyncio.Future[Any]


class Grouper(Generic[T, R]):
    """`run` gives a result for each item, in one statement that has no effect if it is refused.

    It runs in a task of its own, so a caller that is canceled takes no other with it. The
    statement is canceled with the last of its callers.
    """

    def __init__(self, run: Callable[[list[T]], Awaitable[Sequence[R]]]) -> None:
        self._run = run
        self._waiting = deque[_Member]()
        self._under_way: dict[asyncio.Timeout, list[_Member]] = {}
        self._is_draining = False
        self._background = Background()

    async def submit(self, item: T, size_bytes: int = 0) -> R:
        result: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Member(item, size_bytes, result))
        if not self._is_draining:
            self._is_draining = True
            self._background.start(self._drain())
        try:
            return await result
        except asyncio.CancelledError:
            for limit, group in self._under_way.items():
                if not (limit.expired() or _still_awaited(group)):
                    limit.reschedule(0)
            raise

    async def _drain(self) -> None:
        try:
            while self._waiting:
                await self._attempt(self._next_group())
        finally:
            self._is_draining = False

    def _next_group(self) -> list[_Member]:
        group, size_bytes = list[_Member](), 0
        while self._waiting and len(group) < _MAX_MEMBERS and size_bytes < _MAX_BYTES:
            group.append(self._waiting.popleft())
            size_bytes += group[-1].size_bytes
        return group

    async def _attempt(self, group: list[_Member]) -> None:
        """A refused group is halved until the refusal is one member's own."""
        if not (group := _still_awaited(group)):
            return
        try:
            results = await self._run_while_awaited(group)
        except Exception as error:
            # After an outage the statement may have committed, so it must not run again.
            is_refusal = isinstance(error, asyncpg.PostgresError) and not isinstance(error, OUTAGES)
            if is_refusal and (middle := len(group) // 2):
                self._background.start(self._attempt(group[:middle]))
                self._background.start(self._attempt(group[middle:]))
                return
            if isinstance(error, DatabaseSilent):  # The next group would wait as long again.
                group += self._waiting
            for member in _still_awaited(group):
                member.result.set_exception(error)
        else:
            for member, result in zip(group, results, strict=True):
                if not member.result.done():
                    member.result.set_result(result)

    async def _run_while_awaited(self, group: list[_Member]) -> Sequence[R]:
        async with asyncio.timeout(None) as limit:
            self._under_way[limit] = group
            try:
                return await self._run([each.item for each in group])
            finally:
                del self._under_way[limit]


def grouper(
    store: Store, key: Hashable, run: Callable[[Store, Any, list[T]], Awaitable[Sequence[R]]]
) -> Grouper[T, R]:
    """The store's grouper for one kind of statement. `run` gets the key before the items."""
    if (found := store.groupers.get(key)) is None:
        found = store.groupers[key] = Grouper(partial(run, store, key))
    return found


async def lookup(store: Store, query: str, key: str) -> tuple[Any, ...] | None:
    """The row that a query finds for the text `$1`.

    The read begins after this call, so it is as fresh as one made alone.
    """
    return await grouper(store, query, _look_up_all).submit(key)


async def _look_up_all(store: Store, query: str, keys: list[str]) -> list[tuple[Any, ...] | None]:
    # The keys are JSON and not an array, whose length would make PostgreSQL plan each call anew.
    rows = await store.pool.fetch(
        f"""
        SELECT wanted.key, found.* FROM jsonb_array_elements_text($1) AS wanted (key),
            LATERAL ({query.replace("$1", "wanted.key")} LIMIT 1) AS found
        """,
        set(keys),
    )
    found = {row[0]: row[1:] for row in rows}
    return [found.get(key) for key in keys]


def _still_awaited(members: list[_Member]) -> list[_Member]:
    return [each for each in members if not each.result.done()]
