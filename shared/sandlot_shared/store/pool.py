"""asyncpg's pool, with a fast path for single statements and a watchdog for a frozen server."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import asyncpg

from sandlot_shared.runtime.background import Background, abandon

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
else:
    Connection = asyncpg.Connection

T = TypeVar("T")

# Silence is counted in ticks and not by the clock, so that a stall of this process is not mistaken
# for a stall of the server.
_TICK_S = 0.5
_TICKS_BEFORE_PROBE = 2
_TICKS_BEFORE_FAILURE = 8
_RELEASE_TIMEOUT_S = 5


class DatabaseSilent(ConnectionError):
    def __init__(self) -> None:
        super().__init__(f"PostgreSQL has answered nothing for {_TICKS_BEFORE_FAILURE * _TICK_S} s")


@dataclass(eq=False)
class _Use:
    limit: asyncio.Timeout
    connection: Connection | None = None


class Pool:
    """Keeps one connection checked out, because releasing one takes as long as a small query.

    It is always the same connection, because each connection prepares and plans every statement
    separately.
    """

    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]", database_url: str) -> None:
        self._pool = pool
        self._database_url = database_url
        self._kept: Connection | None = None
        self._is_kept_busy = False
        self._other_statements = 0
        self._is_closing = False
        self._uses: set[_Use] = set()
        self._has_answered = self._is_watching = False
        self._background = Background()
        self.terminate = pool.terminate
        self.fails_fast = False
        """Whether pending statements fail once the server stops answering.

        A statement that is merely slow is left running.
        """

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Connection]:
        async with self._watched() as use:
            use.connection = connection = await self._pool.acquire()
            try:
                yield connection
            except BaseException:
                self._release_later(connection)
                raise
            await self._pool.release(connection)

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
        if self._is_kept_busy:
            self._other_statements += 1
            try:
                async with self.acquire() as connection:
                    return await statement(connection)
            finally:
                self._other_statements -= 1
        self._is_kept_busy = True
        try:
            async with self._watched() as use:
                return await self._run_on_kept(statement, use)
        finally:
            self._is_kept_busy = False

    async def _run_on_kept(self, statement: Callable[[Connection], Awaitable[T]], use: _Use) -> T:
        use.connection = connection = self._take_kept() or await self._pool.acquire()
        try:
            result = await statement(connection)
        except BaseException:
            self._release_later(connection)
            raise
        if self._is_closing or (self._other_statements and self._is_exhausted()):
            await self._pool.release(connection)
        else:
            self._kept = connection
        return result

    def _release_later(self, connection: Connection) -> None:
        """Runs in the background, because a release waits for the server to confirm a cancel."""

        async def release() -> None:
            with suppress(OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
                await self._pool.release(connection, timeout=_RELEASE_TIMEOUT_S)

        self._background.start(release())

    @asynccontextmanager
    async def _watched(self) -> AsyncIterator[_Use]:
        use = _Use(asyncio.timeout(None))
        if self.fails_fast and not self._is_watching:
            self._is_watching = True
            self._background.start(self._watch())
        try:
            async with use.limit:
                self._uses.add(use)
                try:
                    yield use
                finally:
                    self._uses.discard(use)
        except Exception:
            if use.limit.expired():
                raise DatabaseSilent from None
            raise
        self._has_answered = True

    async def _watch(self) -> None:
        """Fails all pending statements if the server is frozen or unreachable.

        A probe tells that case from a slow statement.
        """
        silent_ticks, probes = 0, list[asyncio.Task[None]]()
        try:
            while self._uses:
                self._has_answered = False
                await asyncio.sleep(_TICK_S)
                silent_ticks = 0 if self._has_answered else silent_ticks + 1
                if silent_ticks == _TICKS_BEFORE_PROBE:
                    probes.append(asyncio.create_task(self._probe()))
                elif silent_ticks in (0, _TICKS_BEFORE_FAILURE):
                    if silent_ticks:
                        self._fail_all()
                    silent_ticks = 0
                    while probes:
                        abandon(probes.pop())
        finally:
            self._is_watching = False
            for probe in probes:
                abandon(probe)

    async def _probe(self) -> None:
        """Opens a new connection, because slow statements may be using all of the pool's."""
        with suppress(asyncpg.TooManyConnectionsError):
            connection = await asyncpg.connect(self._database_url)
            connection.terminate()
        self._has_answered = True

    def _fail_all(self) -> None:
        uses, self._uses = self._uses, set()
        for use in uses:
            use.limit.reschedule(0)
            # Terminate the connection, or its transaction would hang in the rollback. A proxy that
            # has been released already raises InterfaceError.
            with suppress(asyncpg.InterfaceError):
                if use.connection:
                    use.connection.terminate()

    def _is_exhausted(self) -> bool:
        return self._pool.get_size() == self._pool.get_max_size() and not self._pool.get_idle_size()

    def _take_kept(self) -> Connection | None:
        kept, self._kept = self._kept, None
        # If the server closed the connection, the pool has taken it back and its proxy raises
        # InterfaceError.
        with suppress(asyncpg.InterfaceError):
            if kept and kept.is_closed():
                kept.terminate()
            else:
                return kept
        return None
