"""Reads events in the order of their positions."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import asyncpg
import msgspec

from sandlot_shared.domain.events import AnyEvent, OpaqueEvent, Recorded
from sandlot_shared.domain.id_kinds import Kind
from sandlot_shared.protocol.subscriptions import (
    MIN_RESTORED_POSITION,
    START,
    Filter,
    Place,
    StoredEvent,
)
from sandlot_shared.runtime.ids import region_of
from sandlot_shared.store.database import Store
from sandlot_shared.store.paging import Batch, Conditions, batch_of, within_bytes
from sandlot_shared.store.pool import Connection

EVERYTHING = Filter()

_COLUMNS = ", ".join(StoredEvent._fields[:-2])
WHOLE_HISTORY = f"""(
    SELECT {_COLUMNS}, NULL AS origin_region, NULL::bigint AS origin_position FROM history
    UNION ALL SELECT {_COLUMNS}, origin_region, origin_position FROM imported_events
) AS history"""
"""In place of the view `history`: with what sandboxes did in other regions."""

_NUMBERED_AT_ONCE = 1000
_decoder = msgspec.json.Decoder(AnyEvent)
_EVENT_ID = re.compile(
    r"([a-z0-9]+)-(?:([0-9]{1,9})(?:r([0-9]{1,18}))?|a([0-9]{1,18})(?:-([a-z0-9]+))?)"
)
_LAST_KEPT = """
    SELECT last_kept_position FROM epochs WHERE last_kept_position < {0} AND {0} < start_position
"""


class Scan(NamedTuple):
    events: list[StoredEvent]
    reached: Place
    """Where the next scan starts. It is also past the events that the filter left out."""
    has_gap: bool
    """Activity or deleted resources' events that came after the starting place have expired."""
    has_more: bool
    last_kept: int | None
    """Set if a restore has lost the starting place: the last position that its backup held."""


async def number_committed(
    store: Store, tenant_id: str | None = None, connection: Connection | None = None
) -> None:
    """Give a position to every committed event of the tenant, or of all tenants.

    A reader calls this first, so that a caller sees its own writes without waiting for the relay.
    When nothing is unnumbered it takes no lock and writes nothing. A `connection` also numbers
    its own transaction's events, and holds the lock until that ends.
    """
    database, numbered = connection or store.pool, _NUMBERED_AT_ONCE
    while numbered == _NUMBERED_AT_ONCE:
        numbered = await database.fetchval("SELECT number_events($1, $2)", numbered, tenant_id)


async def scan(
    store: Store,
    tenant_id: str,
    wanted: Filter = EVERYTHING,
    after: Place = START,
    *,
    limit: int,
    skipped: int = 0,
    max_bytes: int | None = None,
    with_imported: bool = False,
) -> Scan:
    """`with_imported` adds other regions' events, if the filter names a sandbox or an operation."""
    await number_committed(store, tenant_id)
    where = _matching(tenant_id, wanted, after)
    query = f"""
        SELECT * FROM {_source_for(wanted) if with_imported else "history"} WHERE {where}
        ORDER BY position LIMIT {limit + 1:d} OFFSET {skipped:d}
    """
    if max_bytes:
        query = within_bytes(query, "position", "data", max_bytes)
    # One statement, so that the events and both ends of the log are of the same moment.
    rows = await store.pool.fetch(
        f"""
        SELECT found.*, numbered_position AS newest,
            ({_LAST_KEPT.format("$2")}) AS last_kept,
            expired_position, removed_position, removed_horizon
        FROM cell LEFT JOIN tenants ON tenants.id = $1
        LEFT JOIN ({query}) AS found ON true ORDER BY position
        """,
        *where.values,
    )
    events = batch_of([row for row in rows if row["position"]], limit, from_row)
    end = events[-1].position if events.has_more else rows[0]["newest"]
    expired, removed, removed_horizon = (
        rows[0][each] or 0 for each in ("expired_position", "removed_position", "removed_horizon")
    )
    horizon = max(expired, removed_horizon)
    has_gap = (wanted.takes_activity and expired > max(after)) or (
        removed > after.position and removed_horizon > after.horizon
    )
    return Scan(events, Place(end, horizon), has_gap, events.has_more, rows[0]["last_kept"])


async def scan_back(
    store: Store, tenant_id: str, wanted: Filter, before: int | None, *, limit: int, max_bytes: int
) -> Batch[StoredEvent]:
    """The events before a position, newest first. It passes over whatever has expired."""
    await number_committed(store, tenant_id)
    where = _matching(tenant_id, wanted, START)
    where.add("position < {}", before)
    query = f"""
        SELECT * FROM {_source_for(wanted)} WHERE {where} ORDER BY position DESC LIMIT {limit + 1:d}
    """
    query = within_bytes(query, "position DESC", "data", max_bytes)
    return batch_of(await store.pool.fetch(query, *where.values), limit, from_row)


def _source_for(wanted: Filter) -> str:
    return WHOLE_HISTORY if wanted.sandbox or wanted.operation_id else "history"


def _matching(tenant_id: str, wanted: Filter, after: Place) -> Conditions:
    """The tenant is `$1`, and the position `$2`."""
    where = Conditions()
    where.add("tenant_id = {}", tenant_id)
    where.add("position > {}", after.position)
    where.add(f"NOT starts_with(stream_id, '{Kind.FILE_SERVER}')")
    where.add("subject = {}", wanted.sandbox_id)
    where.add("stream_id = {}", wanted.target_id)
    where.add("operation_id = {}", wanted.operation_id)
    where.add("actor = {}", wanted.actor)
    where.add("type = ANY({})", list(wanted.exact_types) or None)
    where.add(
        "subject IN (SELECT id FROM sandboxes WHERE tenant_id = $1 AND metadata @> {})",
        wanted.metadata or None,
    )
    return where


async def newest(store: Store) -> Place:
    await number_committed(store)
    return Place(await store.pool.fetchval("SELECT numbered_position FROM cell"))


async def last_before(store: Store, tenant_id: str, moment: datetime) -> int:
    """The position after which a scan finds all that happened since `moment`."""
    position = await store.pool.fetchval(
        """
        SELECT coalesce(min(position) - 1, (SELECT numbered_position FROM cell))
        FROM history WHERE tenant_id = $1 AND position > 0 AND at >= $2
        """,
        tenant_id,
        moment,
    )
    return int(position)


async def last_kept(store: Store, position: int) -> int | None:
    """If a restore has lost this position, returns the last one that its backup held."""
    kept: int | None = await store.pool.fetchval(_LAST_KEPT.format("$1"), position)
    return kept


async def position_of(store: Store, tenant_id: str, event_id: str) -> int | None:
    if not (parts := _EVENT_ID.fullmatch(event_id)):
        return None
    named = int(digits) if (digits := parts[3] or parts[4]) else None
    region = (parts[5] or region_of(parts[1], Kind.SANDBOX)) if parts[4] else None
    imported: int | None = await store.pool.fetchval(
        """
        SELECT min(position) FROM imported_events
        WHERE tenant_id = $1 AND stream_id = $2 AND version = $3
            AND origin_position = coalesce($4, origin_position)
            AND origin_region = coalesce($5, origin_region)
        """,
        *(tenant_id, parts[1], int(parts[2] or 0), named, region),
    )
    if imported or region not in (None, store.region):
        return imported
    if named is not None:
        return named
    await number_committed(store, tenant_id)
    position: int | None = await store.pool.fetchval(
        """
        SELECT position FROM events
        WHERE tenant_id = $1 AND stream_id = $2 AND version = $3 AND position > 0 AND position < $4
        """,
        *(tenant_id, parts[1], int(parts[2]), MIN_RESTORED_POSITION),
    )
    return position


def from_row(row: asyncpg.Record) -> StoredEvent:
    return StoredEvent._make(row.get(column) for column in StoredEvent._fields)


def decoded(stored: StoredEvent) -> Recorded:
    """An event that does not decode becomes an `OpaqueEvent`, so that it stops no reader."""
    event: AnyEvent | OpaqueEvent
    event = OpaqueEvent(stored.type, operation_id=stored.operation_id)
    if not stored.is_retired:
        with suppress(ValueError, msgspec.DecodeError):
            event = _decode(stored.data, stored.schema_version)
    return Recorded(
        position=stored.position,
        stream_id=stored.stream_id,
        version=stored.version,
        tenant_id=stored.tenant_id,
        at=stored.at,
        traceparent=stored.traceparent,
        event=event,
        subject=stored.subject,
        actor=stored.actor,
    )


def decode_event(row: asyncpg.Record) -> Any:
    """From a row with `data` and `schema_version`. Raises if this release cannot read it."""
    return _decode(row["data"], row["schema_version"])


def _decode(data: bytes, schema_version: int) -> AnyEvent:
    event: AnyEvent = _decoder.decode(data)
    if schema_version > event.schema_version:
        raise ValueError(f"a newer Sandlot wrote this event (schema {schema_version})")
    return event
