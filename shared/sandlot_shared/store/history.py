"""Reads events in the order of their positions."""

from typing import Any

import asyncpg
import msgspec

from sandlot_shared.events import SCHEMA_VERSION, Activity, Event, Recorded
from sandlot_shared.store.conditions import Conditions
from sandlot_shared.store.database import Store

_decoder = msgspec.json.Decoder(Event | Activity)


def decode_event(row: asyncpg.Record) -> Any:
    if row["schema_version"] > SCHEMA_VERSION:
        raise ValueError(f"a newer Sandlot wrote this event (schema {row['schema_version']})")
    return _decoder.decode(row["data"])


async def read(
    store: Store,
    tenant_id: str,
    *,
    after: int,
    limit: int,
    skipped: int = 0,
    stream_id: str | None = None,
    operation_id: str | None = None,
    type: str | None = None,
) -> list[Recorded]:
    where = Conditions()
    where.add("tenant_id = {}", tenant_id)
    where.add("position > {}", after)
    where.add("stream_id = {}", stream_id)
    where.add("operation_id = {}", operation_id)
    where.add("type = {}", type)
    rows = await store.pool.fetch(
        f"SELECT * FROM history WHERE {where} ORDER BY position LIMIT {limit:d} OFFSET {skipped:d}",
        *where.values,
    )
    return [_recorded(row) for row in rows]


async def next_to_publish(store: Store, published: int, limit: int) -> list[Recorded]:
    """Number what has been committed, and return what follows the last published position."""
    rows = await store.pool.fetch("SELECT * FROM relay_events($1, $2)", published, limit)
    return [_recorded(row) for row in rows]


def _recorded(row: asyncpg.Record) -> Recorded:
    return Recorded(
        position=row["position"],
        stream_id=row["stream_id"],
        version=row["version"],
        tenant_id=row["tenant_id"],
        at=row["at"],
        traceparent=row["traceparent"],
        event=decode_event(row),
    )
