"""The connection to PostgreSQL."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import asyncpg
import msgspec
import tenacity

from sandlot_shared.messages import Appended
from sandlot_shared.retries import log_retry
from sandlot_shared.settings import SettingsError
from sandlot_shared.store.migrate import migrate
from sandlot_shared.store.pool import Pool
from sandlot_shared.store.statements import Statement

# What a server that is down, starting or stopping raises.
OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TooManyConnectionsError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)

_POOL_SIZE = 10
_QUERY_TIMEOUT_S = 30


@dataclass
class Store:
    pool: Pool
    region: str
    database_id: str
    after_append: list[Callable[[Appended], Awaitable[None]]] = field(default_factory=list)
    """Called after each commit of events, unless the relay appended them."""
    append_by_relay: Callable[[Sequence[Statement]], Awaitable[bool]] | None = None
    """In a process with a relay. False if it leaves the append to the caller."""

    async def close(self) -> None:
        await self.pool.close()


async def open_store(database_url: str, region: str, patience_s: float | None = 30) -> Store:
    """Connect and migrate, waiting `patience_s` for the server, or for ever if that is None."""
    connect = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(OUTAGES),
        wait=tenacity.wait_exponential(0.05, max=2),
        stop=tenacity.stop_never if patience_s is None else tenacity.stop_after_delay(patience_s),
        before_sleep=log_retry("waiting for PostgreSQL"),
        reraise=True,
    )
    pool: asyncpg.Pool[asyncpg.Record] = await connect(_create_pool, database_url)
    try:
        async with pool.acquire() as connection:
            await migrate(connection)
            await connection.execute(
                "INSERT INTO cell (region) VALUES ($1) ON CONFLICT DO NOTHING", region
            )
            (cell,) = await connection.fetch("SELECT database_id, region FROM cell")
        if cell["region"] != region:
            raise SettingsError(
                f"this database belongs to the region {cell['region']}, "
                f"but SANDLOT_REGION is {region}"
            )
    except BaseException:
        pool.terminate()
        raise
    return Store(Pool(pool), region, cell["database_id"])


async def _create_pool(database_url: str) -> "asyncpg.Pool[asyncpg.Record]":
    return await asyncpg.create_pool(
        database_url,
        min_size=1,
        max_size=_POOL_SIZE,
        max_inactive_connection_lifetime=0,
        command_timeout=_QUERY_TIMEOUT_S,
        init=_use_msgspec,
        reset=_keep_session,
    )


async def _use_msgspec(connection: Any) -> None:
    """A jsonb parameter takes any value that msgspec encodes; a jsonb column gives bytes."""
    await connection.set_type_codec(
        "jsonb",
        schema="pg_catalog",
        format="binary",
        # The binary form is a version byte and then the text.
        encoder=lambda value: b"\x01" + msgspec.json.encode(value),
        decoder=lambda data: data[1:],
    )


async def _keep_session(connection: Any) -> None:
    """Nothing here sets session state, so the pool's reset would be a wasted round trip."""
