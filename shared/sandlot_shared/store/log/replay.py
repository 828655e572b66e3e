"""Folds streams from the log alone, with no projection."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import asyncpg
from msgspec.structs import replace

from sandlot_shared.domain.decider import R, fold
from sandlot_shared.domain.id_kinds import Kind, kind_of
from sandlot_shared.protocol import wire
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.log.history import WHOLE_HISTORY, decode_event
from sandlot_shared.store.pool import Connection


class Replayed(NamedTuple):
    aggregate: Aggregate[Any]
    state: Any
    operations: dict[str, wire.Operation]


async def states(
    store: Store, connection: Connection, where: str = "true", *values: object
) -> AsyncIterator[Replayed]:
    """The state of each stream, in the order of their ids. The connection must be in a transaction.

    A retired event changes nothing, but it does count in the version, which ranks orders.
    """
    async for rows in _streams(connection, where, *values):
        if (replayed := _replayed(store, rows)).state:
            yield replayed


def _replayed(store: Store, rows: list[asyncpg.Record]) -> Replayed:
    aggregate = store.aggregates[kind_of(rows[0]["stream_id"])]
    state, operations = None, dict[str, wire.Operation]()
    for row in rows:
        if not row["is_retired"]:
            state, touched = fold(aggregate.evolve, state, [(decode_event(row), row["at"])])
            operations |= touched
        elif state:
            state = replace(state, version=row["version"])
    return Replayed(aggregate, state, operations)


async def as_of(store: Store, resource: R, position: int) -> R | None:
    """The resource as it was after the event at this position, if it existed by then."""
    elsewhere = await store.pool.fetch(
        f"""
        SELECT * FROM imported_events
        WHERE stream_id = $1 AND position <= $2 AND version > 0 AND origin_region = (
            SELECT origin_region FROM {WHOLE_HISTORY}
            WHERE subject = $1 AND position <= $2 ORDER BY position DESC LIMIT 1
        )
        ORDER BY version
        """,
        *(resource.id, position),
    )
    if elsewhere:
        then: R | None = _replayed(store, elsewhere).state
        return then
    async with store.pool.acquire() as connection, connection.transaction():
        so_far = states(
            store, connection, "stream_id = $1 AND position <= $2", resource.id, position
        )
        found: list[R] = [each.state async for each in so_far]
    return found[0] if found else None


async def _streams(
    connection: Connection, where: str, *values: object
) -> AsyncIterator[list[asyncpg.Record]]:
    """Leaves out changes of configuration, which belong to no decider."""
    rows: list[asyncpg.Record] = []
    query = f"""
        SELECT stream_id, version, is_retired, schema_version, coalesce(upcast, data) AS data, at
        FROM events WHERE ({where}) AND NOT starts_with(stream_id, '{Kind.CHANGE}')
        ORDER BY stream_id, version
    """
    async for row in connection.cursor(query, *values, prefetch=200):
        if rows and rows[0]["stream_id"] != row["stream_id"]:
            yield rows
            rows = []
        rows.append(row)
    if rows:
        yield rows
