"""Reads events in the order of their positions."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import asyncpg
import msgspec

from sandlot_shared.events import SCHEMA_VERSION, Activity, Event, Recorded
from sandlot_shared.store.conditions import Conditions
from sandlot_shared.store.database import Store
from sandlot_shared.store.statements import Statement, then_call
from sandlot_shared.subscriptions import START, Filter, Place

EVERYTHING = Filter()

_decoder = msgspec.json.Decoder(Event | Activity)
_EVENT_ID = re.compile(r"([a-z0-9]+)-(?:([0-9]{1,9})|a([0-9]{1,18}))")


class Scan(NamedTuple):
    events: list[Recorded]
    reached: Place
    """Past all that the filter has left out, too."""
    has_gap: bool
    """Activity that came after the place has expired."""


def decode_event(row: asyncpg.Record) -> Any:
    if row["schema_version"] > SCHEMA_VERSION:
        raise ValueError(f"a newer Sandlot wrote this event (schema {row['schema_version']})")
    return _decoder.decode(row["data"])


async def scan(
    store: Store,
    tenant_id: str,
    wanted: Filter = EVERYTHING,
    after: Place = START,
    *,
    limit: int,
    skipped: int = 0,
) -> Scan:
    where = Conditions()
    where.add("tenant_id = {}", tenant_id)
    where.add("position > {}", after.position)
    where.add("stream_id = {}", wanted.sandbox_id)
    where.add("operation_id = {}", wanted.operation_id)
    where.add("type = ANY({})", list(wanted.exact_types) or None)
    where.add(
        "stream_id IN (SELECT id FROM sandboxes WHERE tenant_id = $1 AND metadata @> {})",
        wanted.metadata or None,
    )
    # One statement, so that the events and both ends of the log are of the same moment.
    rows = await store.pool.fetch(
        f"""
        SELECT found.*, numbered_position AS newest,
            coalesce((SELECT expired_position FROM tenants WHERE id = $1), 0) AS horizon
        FROM cell LEFT JOIN (
            SELECT * FROM history WHERE {where} ORDER BY position LIMIT {limit:d} OFFSET {skipped:d}
        ) AS found ON true ORDER BY position
        """,
        *where.values,
    )
    events, horizon = [_recorded(row) for row in rows if row["position"]], rows[0]["horizon"]
    end = events[-1].position if len(events) == limit else rows[0]["newest"]
    return Scan(events, Place(end, horizon), wanted.takes_activity and horizon > max(after))


async def newest(store: Store) -> Place:
    return Place(await store.pool.fetchval("SELECT numbered_position FROM cell"))


async def last_before(store: Store, tenant_id: str, moment: datetime) -> int:
    """The position from which on a scan finds all that happened since."""
    position = await store.pool.fetchval(
        """
        SELECT coalesce(min(position) - 1, (SELECT numbered_position FROM cell))
        FROM history WHERE tenant_id = $1 AND at >= $2
        """,
        tenant_id,
        moment,
    )
    return int(position)


async def position_of(store: Store, tenant_id: str, event_id: str) -> int | None:
    if not (parts := _EVENT_ID.fullmatch(event_id)):
        return None
    if parts[3]:
        return int(parts[3])
    position: int | None = await store.pool.fetchval(
        "SELECT position FROM events WHERE tenant_id = $1 AND stream_id = $2 AND version = $3",
        *(tenant_id, parts[1], int(parts[2])),
    )
    return position


async def requests(
    store: Store, tenant_id: str, kind: str | None, before: int | None, limit: int
) -> list[Recorded]:
    """The events that began operations, newest first."""
    where = Conditions()
    where.add("tenant_id = {} AND type = 'operation.requested' AND position > 0", tenant_id)
    where.add("position < {}", before)
    where.add("data->>'kind' = {}", kind)
    query = f"SELECT * FROM events WHERE {where} ORDER BY position DESC LIMIT {limit:d}"
    return [_recorded(row) for row in await store.pool.fetch(query, *where.values)]


async def next_to_publish(store: Store, published: int, limit: int) -> list[Recorded]:
    """Number what has been committed, and return what follows the last published position."""
    rows = await store.pool.fetch("SELECT * FROM relay_events($1, $2)", published, limit)
    return [_recorded(row) for row in rows]


async def append_for_publishing(
    store: Store, append: Sequence[Statement], published: int, limit: int
) -> list[Recorded]:
    """The append and then `next_to_publish`, in one commit."""
    text, values = then_call(append, Statement("relay_events($1, $2)", (published, limit)))
    return [_recorded(row) for row in await store.pool.fetch(text, *values)]


async def outbox_lag_s(store: Store, published: int) -> float:
    """The age of the oldest lifecycle event that is not yet on the bus."""
    lag_s = await store.pool.fetchval(
        """
        SELECT extract(epoch FROM now() - least(
            (SELECT at FROM events WHERE position IS NULL ORDER BY insertion LIMIT 1),
            (
                SELECT at FROM events
                WHERE position > greatest($1, (SELECT published_position FROM cell))
                ORDER BY position LIMIT 1
            )
        ))
        """,
        published,
    )
    return max(float(lag_s or 0), 0)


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
