"""Removes the history of deleted sandboxes, snapshots and volumes, once it passes the retention.

A sandbox goes together with its snapshots, when the last of them has been deleted. Streams go whole
and with their projections, so a rebuild gives the same rows. Their usage is metered first, and
stays. A template's stream stays too, since a later build of the same name continues it.
"""

from sandlot_shared.store.database import Store
from sandlot_shared.store.log.imported import FORGET_DROPPED
from sandlot_shared.store.pool import Connection
from sandlot_shared.store.projections.metering import IS_METERED

_SUBJECTS_AT_ONCE = 100
_DELETE_TIMEOUT_S = 600

_ENDED = f"""
    SELECT subject FROM usage_meters
    WHERE ended_at < now() - make_interval(secs => $1)
        AND position <= (SELECT published_position FROM cell)
        AND NOT EXISTS (SELECT FROM replications WHERE sandbox_id = subject)
        AND NOT EXISTS (
            SELECT FROM replicas WHERE id = 'rp' || substr(subject, 3) AND region IS NOT NULL
        )
        AND NOT EXISTS (SELECT FROM fork_children WHERE sandbox_id = subject)
        AND NOT EXISTS (
            SELECT FROM batches WHERE id = subject AND (is_running OR EXISTS (
                SELECT FROM fork_children WHERE operation_id = 'op' || substr(id, 3)
            ))
        )
        AND NOT EXISTS (SELECT FROM snapshots WHERE id = subject AND due_at IS NOT NULL)
    ORDER BY ended_at LIMIT {_SUBJECTS_AT_ONCE} FOR UPDATE SKIP LOCKED
"""
_STREAMS = """
    SELECT DISTINCT coalesce(subject, stream_id), stream_id FROM events
    WHERE coalesce(subject, stream_id) = ANY($1) AND position IS NOT NULL
"""
_CHANGED = f"""
    SELECT DISTINCT meter.subject FROM usage_meters AS meter
    JOIN events ON meter.subject = coalesce(events.subject, stream_id)
    WHERE stream_id = ANY($1) AND {IS_METERED} AND (events.position <= meter.position) IS NOT TRUE
"""
_ROWS = {
    "sandboxes": "id",
    "snapshots": "id",
    "replicas": "id",
    "imported_events": "subject",
    "volumes": "id",
    "batches": "id",
    "operations": "document->>'target_id'",
    **dict.fromkeys(("commands", "links", "token_holders"), "sandbox_id"),
    **dict.fromkeys(("command_records", "dropped_commands"), "sandbox_id"),
}
# A sample that is not metered yet stays, and expires with other activity.
_REMOVE_EVENTS = """
    WITH of_events AS (
        DELETE FROM events WHERE stream_id = ANY($1) RETURNING tenant_id, position
    ), of_activity AS (
        DELETE FROM activity WHERE stream_id = ANY($1) AND position <= (
            SELECT cpu_position FROM usage_cursors WHERE tenant_id = activity.tenant_id
        )
        RETURNING tenant_id, position
    )
    UPDATE tenants SET removed_position = greatest(removed_position, highest),
        removed_horizon = greatest(highest, removed_horizon + 1, expired_position + 1)
    FROM (
        SELECT tenant_id, max(position) AS highest
        FROM (TABLE of_events UNION ALL TABLE of_activity) AS gone GROUP BY tenant_id
    ) AS ends
    WHERE id = tenant_id
"""


async def remove_old(store: Store, age_s: float) -> None:
    removed = _SUBJECTS_AT_ONCE
    while removed == _SUBJECTS_AT_ONCE:
        async with store.pool.acquire() as connection, connection.transaction():
            removed = await _remove_batch(connection, age_s)


async def reopen(store: Store, stream_id: str) -> None:
    """Lets a sandbox come back to this region, although the history of its last stay is removed."""
    await store.pool.execute("DELETE FROM removed_streams WHERE id = $1", stream_id)


async def _remove_batch(connection: Connection, age_s: float) -> int:
    # Taken first, so that this cannot deadlock with a rebuild.
    await connection.execute("LOCK TABLE events IN ROW EXCLUSIVE MODE")
    ended = [row[0] for row in await connection.fetch(_ENDED, age_s)]
    subject_of = {row[1]: row[0] for row in await connection.fetch(_STREAMS, ended)}
    # A deleted resource still takes a repeated delete. With its row locked, that append has either
    # committed, and shows as a change, or will be refused.
    for table in ("sandboxes", "snapshots", "volumes", "replicas"):
        lock = f"SELECT FROM {table} WHERE id = ANY($1) ORDER BY id FOR UPDATE"
        await connection.execute(lock, list(subject_of))
    changed = {row[0] for row in await connection.fetch(_CHANGED, list(subject_of))}
    subjects = [each for each in ended if each not in changed]
    streams = [stream for stream, subject in subject_of.items() if subject not in changed]
    await connection.execute("INSERT INTO removed_streams SELECT unnest($1::text[])", streams)
    await connection.execute(FORGET_DROPPED)
    for table, column in _ROWS.items():
        await connection.execute(f"DELETE FROM {table} WHERE {column} = ANY($1)", streams)
    await connection.execute(_REMOVE_EVENTS, streams, timeout=_DELETE_TIMEOUT_S)
    await connection.execute(
        "UPDATE usage_meters SET meter = NULL, ended_at = NULL WHERE subject = ANY($1)", subjects
    )
    return len(subjects)
