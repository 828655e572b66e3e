"""The history that a sandbox has made in other regions.

Only a reader of that sandbox's history gets it. Each event keeps its id, its source and its cursor,
so a reader goes on in any region from where it was in another.
"""

from collections.abc import Mapping, Sequence

import asyncpg
import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.operations import Pending, describe_operation
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import StoredEvent
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.history import decode_event
from sandlot_shared.store.paging import Conditions

_INSERT = f"""
    INSERT INTO imported_events ({", ".join(StoredEvent._fields)}, via_region, via_position)
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12::text::jsonb, $13, $14, $15, $16, $17)
    ON CONFLICT DO NOTHING
"""
_REQUESTS = """
    imported_events, LATERAL (
        SELECT data AS end_data, at AS ended_at, split_part(type, '.', 2) AS state
        FROM imported_events AS ended
        WHERE ended.operation_id = imported_events.operation_id
            AND ended.stream_id = imported_events.stream_id
            AND type IN ('operation.succeeded', 'operation.failed', 'operation.canceled')
        UNION ALL SELECT NULL, NULL, 'failed' ORDER BY ended_at LIMIT 1
    ) AS outcome
"""
# An operation in a replica's history may still be running in the region that owns the sandbox.
_HAS_ARRIVED = (
    "EXISTS (SELECT FROM sandboxes WHERE id = subject AND document->>'departure' IS NULL)"
)
FORGET_DROPPED = """
    DELETE FROM imported_events WHERE subject IN (
        SELECT 'sb' || substr(id, 3) FROM replicas WHERE region IS NULL
            AND NOT EXISTS (SELECT FROM sandboxes WHERE id = 'sb' || substr(replicas.id, 3))
    )
"""
_UNFINISHED = events.Failure(Cause.REGION_LOST, "its region was lost before its end was known")
_decode_end = msgspec.json.Decoder(events.OperationEnded).decode


async def read_up_to(store: Store, sandbox_id: str, region: str) -> int:
    """The position in that region's history after which there is more to import."""
    query = "SELECT max(via_position) FROM imported_events WHERE subject = $1 AND via_region = $2"
    return int(await store.pool.fetchval(query, sandbox_id, region) or 0)


async def add(store: Store, sandbox_id: str, region: str, page: Sequence[StoredEvent]) -> None:
    """Appends a page of what that region has. It is safe to repeat, and does nothing once the
    sandbox has arrived.
    """
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext('sandlot.relay'))")
        query = "SELECT document->>'departure' IS NULL FROM sandboxes WHERE id = $1"
        if is_here := await connection.fetchval(query, sandbox_id):
            return
        if is_here is not None:  # This region still has its own events of an earlier stay.
            page = [each for each in page if each.origin_region != store.region]
        first = await connection.fetchval(
            """
            UPDATE cell SET numbered_position = numbered_position + $1
            RETURNING numbered_position - $1 + 1
            """,
            len(page),
        )
        await connection.executemany(
            _INSERT, [_row(each, position, region) for position, each in enumerate(page, first)]
        )


def _row(event: StoredEvent, position: int, region: str) -> list[object]:
    fields = event._asdict() | {
        "position": position,
        "data": event.data.decode(),
        "origin_region": event.origin_region or region,
        "origin_position": event.origin_position or event.position,
    }
    return [*fields.values(), region, event.position]


async def position_at(store: Store, sandbox_id: str, positions: Mapping[str, int]) -> int | None:
    """This region's position for a reader who has reached these in the regions' own histories.

    None if the sandbox has no imported history.
    """
    position: int | None = await store.pool.fetchval(
        """
        SELECT max(coalesce((
            SELECT position FROM imported_events
            WHERE subject = $1 AND origin_region = region AND origin_position <= reached
            ORDER BY origin_position DESC LIMIT 1
        ), 0))
        FROM unnest($2::text[], $3::bigint[]) AS places (region, reached)
        WHERE EXISTS (SELECT FROM imported_events WHERE subject = $1)
        """,
        *(sandbox_id, list(positions), list(positions.values())),
    )
    return position


async def operations(
    store: Store,
    tenant_id: str,
    limit: int,
    *,
    operation_id: str | None = None,
    target_id: str | None = None,
    before: int | None = None,
    kinds: Sequence[str] = (),
    states: Sequence[str] = (),
) -> list[tuple[int, wire.Operation]]:
    """Those that this region's sandboxes had elsewhere, newest first, with their positions."""
    where = Conditions()
    where.add("tenant_id = {}", tenant_id)
    where.add("operation_id = {}", operation_id)
    where.add("stream_id = {}", target_id)
    where.add("position < {}", before)
    where.add("data->>'kind' = ANY({})", list(kinds) or None)
    where.add("state = ANY({})", list(states) or None)
    where.add(_HAS_ARRIVED)
    rows = await store.pool.fetch(
        f"""
        SELECT * FROM {_REQUESTS}
        WHERE {where} AND type = 'operation.requested' AND NOT is_retired
        ORDER BY position DESC LIMIT {limit:d}
        """,
        *where.values,
    )
    return [(row["position"], _operation(row)) for row in rows]


def _operation(row: asyncpg.Record) -> wire.Operation:
    request = decode_event(row)
    end: events.Event = events.OperationFailed(_UNFINISHED, operation_id=request.operation_id)
    if row["end_data"]:
        end = _decode_end(row["end_data"])
    pending = Pending(request.operation_id, request.kind, row["at"], options=request.options)
    return describe_operation(row["stream_id"], pending, end, row["ended_at"] or row["at"])


async def forget_old(store: Store, activity_age_s: float) -> None:
    """Activity expires. So does all history that neither a sandbox nor a replica has any more."""
    await store.pool.execute(
        "DELETE FROM imported_events WHERE version = 0 AND at < now() - make_interval(secs => $1)",
        activity_age_s,
    )
    await store.pool.execute(FORGET_DROPPED)


async def has_operation(store: Store, operation_id: str) -> bool:
    query = f"SELECT true FROM imported_events WHERE operation_id = $1 AND {_HAS_ARRIVED} LIMIT 1"
    return bool(await store.pool.fetchval(query, operation_id))
