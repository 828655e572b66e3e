"""Writes the rows that derive from events, as those are appended or all over again."""

from collections.abc import Iterable
from typing import Any

from sandlot_shared.domain.decider import R
from sandlot_shared.protocol import wire
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import replay
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.pool import Connection
from sandlot_shared.store.projections import capacity, layers, metering, queue
from sandlot_shared.store.statements import Statement, as_one, for_rows

_OPERATIONS = """
    INSERT INTO operations (id, tenant_id, document)
    SELECT item->1->>'id', item->>0, item->1 FROM jsonb_array_elements($1) AS item
    ON CONFLICT (id) DO UPDATE SET document = excluded.document
"""


def rows(
    aggregate: Aggregate[R],
    before: R | None,
    after: R,
    operations: Iterable[wire.Operation],
    *,
    check_limits: bool = True,
) -> list[Statement]:
    """The aggregate's own rows, and those that every kind of resource has."""
    demand = aggregate.demand(before) if before else None
    reservation = aggregate.reservation(before) if before else None
    return [
        for_rows(_OPERATIONS, [(after.tenant_id, each) for each in operations]),
        *aggregate.rows(before, after),
        *layers.rows(before, after),
        *queue.rows(demand, aggregate.demand(after)),
        *capacity.rows(reservation, aggregate.reservation(after), check=check_limits),
    ]


def tables(aggregates: Iterable[Aggregate[Any]]) -> list[str]:
    own = [table for aggregate in aggregates for table in aggregate.tables]
    return [*own, "operations", "layer_uses", *capacity.TABLES, *queue.TABLES]


async def rebuild(store: Store) -> int:
    """Replaces every projection, and returns the number of streams.

    Appends wait meanwhile. Readers see the old rows until the new ones commit.
    """
    async with store.pool.acquire() as connection, connection.transaction():
        return await rebuild_in(store, connection)


async def rebuild_in(store: Store, connection: Connection) -> int:
    """Like `rebuild`, in a transaction that the caller has begun."""
    await connection.execute("LOCK TABLE events IN EXCLUSIVE MODE")
    for table in tables(store.aggregates.values()):
        await connection.execute(f"DELETE FROM {table}")
    await metering.reset(connection)
    count = 0
    async for aggregate, state, operations in replay.states(store, connection):
        text, values = as_one(rows(aggregate, None, state, operations.values(), check_limits=False))
        await connection.execute(text, *values)
        count += 1
    return count
