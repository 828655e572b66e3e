"""asyncpg's pool, with a short way for single statements."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import asyncpg

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
else:
    Connection = asyncpg.Connection

T = TypeVar("T")


class Pool:
    """Keeps one connection between statements: giving it back takes as long as a small query.

    It stays the same one, since each prepares and plans every statement for itself.
    """

    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._pool = pool
        self._kept: Connection | None = None
        self._is_kept_one_busy = False
        self._beside_it = 0
        self._is_closing = False
        self.acquire = pool.acquire
        self.terminate = pool.terminate

    async def execute(self, query: str, *values: object) -> str:
        return await self._run(lambda connection: connection.execute(query, *values))

    async def executemany(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        await self._run(lambda connection: connection.executemany(query, rows))

    async def fetch(self, query: str, *values: object) -> list[asyncpg.Record]:
        return await self._run(lambda connection: connection.fetch(query, *values))

    async def fetchrow(self, query: str, *values: object) -> asyncpg.Record | None:
        return await self._run(lambda connection: connection.fetchrow(query, *values))

    async def fetchval(self, query: str, *values: object) -> Any:
        return await self._run(lambda connection: connection.fetchval(query, *values))

    async def close(self) -> None:
        self._is_closing = True
        if connection := self._take_kept():
            await self._pool.release(connection)
        await self._pool.close()

    async def _run(self, statement: Callable[[Connection], Awaitable[T]]) -> T:
        if self._is_kept_one_busy:
            self._beside_it += 1
            try:
                async with self._pool.acquire() as connection:
                    return await statement(connection)
            finally:
                self._beside_it -= 1
        self._is_kept_one_busy = True
        try:
            return await self._run_on_kept(statement)
        finally:
            self._is_kept_one_busy = False

    async def _run_on_kept(self, statement: Callable[[Connection], Awaitable[T]]) -> T:
        connection = self._take_kept() or await self._pool.acquire()
        try:
            result = await statement(connection)
        except BaseException:
            await self._pool.release(connection)
            raise
        if self._is_closing or (self._beside_it and self._is_exhausted()):
            await self._pool.release(connection)
        else:
            self._kept = connection
        return result

    def _is_exhausted(self) -> bool:
        return self._pool.get_size() == self._pool.get_max_size() and not self._pool.get_idle_size()

    def _take_kept(self) -> Connection | None:
        kept, self._kept = self._kept, None
        # The pool has taken back one that the server closed, and its proxy then refuses any call.
        with suppress(asyncpg.InterfaceError):
            if kept and kept.is_closed():
                kept.terminate()
            else:
                return kept
        return None
