"""Adds a tenant's new events and CPU samples to the tables that usage reports read.

It follows the history by position, so an append pays nothing for it. The scheduler keeps it near
the end, and a report does the rest before it reads.
"""

from collections import defaultdict
from itertools import groupby

import asyncpg
import msgspec

from sandlot_shared.domain.id_kinds import Kind, kind_of
from sandlot_shared.domain.usage import Meter, Span, without_downtime
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.history import decode_event, number_committed
from sandlot_shared.store.pool import Connection

TABLES = ("usage_cursors", "usage_meters", "usage_spans", "usage_cpu")
IS_METERED = f"NOT is_retired AND NOT starts_with(stream_id, '{Kind.CHANGE}')"

_BEFORE_ALL = -(2**63)
_EVENTS_AT_ONCE = 500
_ACTIVITY_AT_ONCE = 5000

_NEXT_EVENTS = f"""
    SELECT position, CASE WHEN {IS_METERED} THEN coalesce(subject, stream_id) END AS subject
    FROM events WHERE tenant_id = $1 AND position > $2 ORDER BY position LIMIT {_EVENTS_AT_ONCE}
"""
# All that is new of each subject, also beyond the batch: a migrated snapshot's events have lower
# positions than those of its sandbox.
_NEW_OF_SUBJECTS = f"""
    SELECT wanted.subject, found.* FROM unnest($1::text[], $2::bigint[]) AS wanted (subject, after),
    LATERAL (
        SELECT stream_id, version, position, schema_version, coalesce(upcast, data) AS data, at
        FROM events WHERE coalesce(events.subject, stream_id) = wanted.subject COLLATE "C"
            AND position > after AND {IS_METERED}
        OFFSET 0
    ) AS found
    ORDER BY wanted.subject, stream_id, version
"""
_RESTORES = """
    SELECT (data->>'backup_at')::timestamptz, at FROM epochs, LATERAL (
        SELECT data, at FROM events
        WHERE tenant_id = $1 AND position > start_position AND type = 'region.restored'
        ORDER BY position LIMIT 1
    ) AS restored
    WHERE data->>'backup_at' IS NOT NULL
        AND restored_at >= (SELECT created_at FROM tenants WHERE id = $1)
    ORDER BY start_position
"""
_SAVE_METER = """
    INSERT INTO usage_meters VALUES ($1, $2, $3, $4, $5, $6, $7)
    ON CONFLICT (subject) DO UPDATE
    SET (is_sandbox, metadata, position, meter, ended_at) = ($3, $4, $5, $6, $7)
"""
_ADD_SPAN = """
    INSERT INTO usage_spans VALUES ($1, $2, $3, coalesce($4::timestamptz, 'infinity'), $5, $6, $7)
"""
_ADD_SAMPLES = f"""
    WITH batch AS (
        SELECT position, stream_id, type, at, data FROM activity
        WHERE tenant_id = $1 AND position > $2 ORDER BY position LIMIT {_ACTIVITY_AT_ONCE}
    ), added AS (
        INSERT INTO usage_cpu AS old
        SELECT $1, (at AT TIME ZONE 'UTC')::date, stream_id,
            sum(used), array_agg(at), array_agg(used)
        FROM (
            SELECT stream_id, at, (data->'cpu_seconds')::numeric AS used FROM batch
            WHERE type = 'usage.sampled' AND jsonb_typeof(data->'cpu_seconds') = 'number'
        ) AS sampled
        GROUP BY 2, 3
        ON CONFLICT (tenant_id, day, subject) DO UPDATE
        SET seconds = old.seconds + excluded.seconds,
            sampled_at = old.sampled_at || excluded.sampled_at,
            samples = old.samples || excluded.samples
    )
    SELECT count(*), max(position) FROM batch
"""


async def catch_up(store: Store, tenant_id: str) -> None:
    """Each batch commits with its cursor, so nothing is counted twice or left out."""
    await number_committed(store, tenant_id)
    has_more = True
    while has_more:
        async with store.pool.acquire() as connection, connection.transaction():
            has_more = await _add_batch(connection, tenant_id)


async def lock(connection: Connection, tenant_id: str) -> None:
    query = "SELECT pg_advisory_xact_lock(hashtext('sandlot.usage'), hashtext($1))"
    await connection.execute(query, tenant_id)


async def reset(connection: Connection) -> None:
    """Has the spans worked out again, for every subject that still has its history."""
    await connection.execute("LOCK TABLE usage_cursors IN EXCLUSIVE MODE")
    await connection.execute(
        """
        WITH meters AS (DELETE FROM usage_meters WHERE meter IS NOT NULL RETURNING subject),
            spans AS (DELETE FROM usage_spans WHERE subject IN (SELECT subject FROM meters))
        UPDATE usage_cursors SET position = NULL
        """
    )


async def _add_batch(connection: Connection, tenant_id: str) -> bool:
    """Returns whether there may be more."""
    await lock(connection, tenant_id)
    # FOR UPDATE waits for a reset, also if there is no row.
    query = "SELECT position, cpu_position FROM usage_cursors WHERE tenant_id = $1 FOR UPDATE"
    position, cpu_position = await connection.fetchrow(query, tenant_id) or (None, 0)
    if events := await connection.fetch(_NEXT_EVENTS, tenant_id, position or _BEFORE_ALL):
        position = events[-1]["position"]
        await _advance(connection, tenant_id, {row["subject"] for row in events} - {None})
    ((count, last),) = await connection.fetch(_ADD_SAMPLES, tenant_id, cpu_position)
    if events or count:
        await connection.execute(
            """
            INSERT INTO usage_cursors VALUES ($1, $2, $3)
            ON CONFLICT (tenant_id) DO UPDATE SET position = $2, cpu_position = $3
            """,
            *(tenant_id, position, last or cpu_position),
        )
    return bool(len(events) == _EVENTS_AT_ONCE or count == _ACTIVITY_AT_ONCE)


async def _advance(connection: Connection, tenant_id: str, subjects: set[str]) -> None:
    query = "SELECT subject, position, meter FROM usage_meters WHERE subject = ANY($1)"
    known = {row[0]: row for row in await connection.fetch(query, list(subjects))}
    after = {each: known[each]["position"] if each in known else _BEFORE_ALL for each in subjects}
    new = await connection.fetch(_NEW_OF_SUBJECTS, list(after), list(after.values()))
    restores = [(row[0], row[1]) for row in await connection.fetch(_RESTORES, tenant_id)]
    meters, spans = [], []
    for subject, group in groupby(new, lambda row: row["subject"]):
        rows, saved = list(group), known[subject]["meter"] if subject in known else None
        meter = msgspec.json.decode(saved, type=Meter) if saved else Meter()
        for whole in _spans(meter, rows):
            for span in without_downtime(whole, restores):
                held = msgspec.structs.astuple(span.held)
                spans.append((tenant_id, subject, span.since, span.until, *held))
        metadata = meter.sandbox.spec.metadata if meter.sandbox else {}
        position = max(row["position"] for row in rows)
        ended_at = max(row["at"] for row in rows) if meter.has_ended else None
        is_sandbox = meter.sandbox is not None and kind_of(subject) != Kind.FILE_SERVER
        meters.append((subject, tenant_id, is_sandbox, metadata, position, meter, ended_at))
    await connection.execute(
        "DELETE FROM usage_spans WHERE tenant_id = $1 AND until = 'infinity' AND subject = ANY($2)",
        *(tenant_id, [each[0] for each in meters]),
    )
    await connection.executemany(_ADD_SPAN, spans)
    await connection.executemany(_SAVE_METER, meters)


def _spans(meter: Meter, rows: list[asyncpg.Record]) -> list[Span]:
    own, snapshots = [], defaultdict(list)
    for row in rows:
        entry = decode_event(row), row["at"]
        if kind_of(row["stream_id"]) == Kind.SNAPSHOT:
            snapshots[row["stream_id"]].append(entry)
        elif kind_of(row["stream_id"]) != Kind.BATCH:  # Its children are metered, each by itself.
            own.append(entry)
    return meter.advance(own, snapshots.values())
