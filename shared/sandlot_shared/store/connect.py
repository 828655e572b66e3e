"""Connects to PostgreSQL, and brings its schema up to date."""

from typing import Any

import asyncpg
import msgspec
import tenacity

from sandlot_shared.domain.id_kinds import Kind
from sandlot_shared.runtime.retries import log_retry
from sandlot_shared.runtime.settings import SettingsError
from sandlot_shared.store.database import OUTAGES, Publisher, Store
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.log.migrate import migrate
from sandlot_shared.store.pool import Pool
from sandlot_shared.store.projections import writes
from sandlot_shared.store.projections.batches import BATCHES
from sandlot_shared.store.projections.replicas import REPLICAS
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from sandlot_shared.store.projections.snapshots import SNAPSHOTS
from sandlot_shared.store.projections.templates import TEMPLATES
from sandlot_shared.store.projections.volumes import VOLUMES

AGGREGATES: tuple[Aggregate[Any], ...] = (
    SANDBOXES,
    SNAPSHOTS,
    TEMPLATES,
    VOLUMES,
    BATCHES,
    REPLICAS,
)

_POOL_SIZE = 10
_QUERY_TIMEOUT_S = 30


async def open_store(
    database_url: str,
    region: str,
    patience_s: float | None = 30,
    publisher: Publisher | None = None,
    for_restore: bool = False,
) -> Store:
    """Connect and migrate, waiting `patience_s` for the server, or for ever if that is None."""
    pool = await create_pool(database_url, patience_s)
    try:
        async with pool.acquire() as connection, connection.transaction():
            needs_rebuild = await migrate(connection)
            await connection.execute(
                "INSERT INTO cell (region) VALUES ($1) ON CONFLICT DO NOTHING", region
            )
            (cell,) = await connection.fetch("SELECT database_id, region, restoring FROM cell")
            if cell["restoring"] and not for_restore:
                raise SettingsError(
                    "the restore of this database has not finished; if it was interrupted, "
                    "run the same `sandlot restore` again"
                )
            if cell["region"] != region:
                raise SettingsError(
                    f"this database belongs to the region {cell['region']}, "
                    f"but SANDLOT_REGION is {region}"
                )
            aggregates = {each.kind: each for each in AGGREGATES}
            aggregates[Kind.FILE_SERVER] = SANDBOXES
            store = Store(
                Pool(pool, database_url), region, cell["database_id"], aggregates, publisher
            )
            if needs_rebuild:
                await writes.rebuild_in(store, connection)
    except BaseException:
        pool.terminate()
        raise
    return store


async def create_pool(
    database_url: str, patience_s: float | None
) -> "asyncpg.Pool[asyncpg.Record]":
    connect = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(OUTAGES),
        wait=tenacity.wait_exponential(0.05, max=2),
        stop=tenacity.stop_never if patience_s is None else tenacity.stop_after_delay(patience_s),
        before_sleep=log_retry("waiting for PostgreSQL"),
        reraise=True,
    )
    return await connect(_create_pool, database_url)


async def _create_pool(database_url: str) -> "asyncpg.Pool[asyncpg.Record]":
    try:
        return await asyncpg.create_pool(
            database_url,
            min_size=1,
            max_size=_POOL_SIZE,
            max_inactive_connection_lifetime=0,
            command_timeout=_QUERY_TIMEOUT_S,
            init=_use_msgspec,
            reset=_keep_session,
        )
    except OSError:
        raise  # A certificate that fails its check is a ValueError too.
    except ValueError:
        # asyncpg quotes the part that it cannot parse, which is most often of the password.
        raise SettingsError(
            "SANDLOT_DATABASE_URL cannot be used: write postgresql://USER:PASSWORD@HOST:PORT/NAME, "
            "with the password percent-encoded, and check its ssl options"
        ) from None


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
