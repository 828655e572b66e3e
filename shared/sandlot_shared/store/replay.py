"""Answers that come from the log alone, and from no projection."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from sandlot_shared import wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import Event
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.lifecycle.usage import add_usage
from sandlot_shared.lifecycle.views import fold
from sandlot_shared.store.database import Store
from sandlot_shared.store.history import decode_event
from sandlot_shared.store.pool import Connection


async def histories(
    connection: Connection, where: str = "true", *values: object
) -> AsyncIterator[list[tuple[Event, datetime]]]:
    """Each sandbox's events. The connection must be in a transaction."""
    history: list[tuple[Event, datetime]] = []
    query = f"""
        SELECT version, schema_version, data, at FROM events WHERE {where}
        ORDER BY stream_id, version
    """
    async for row in connection.cursor(query, *values, prefetch=200):
        if row["version"] == 1 and history:
            yield history
            history = []
        history.append((decode_event(row), row["at"]))
    if history:
        yield history


async def sandbox_as_of(store: Store, sandbox_id: str, position: int) -> Sandbox | None:
    async with store.pool.acquire() as connection, connection.transaction():
        so_far = histories(connection, "stream_id = $1 AND position <= $2", sandbox_id, position)
        found = [fold(None, history)[0] async for history in so_far]
    return found[0] if found else None


async def usage(store: Store, tenant_id: str, since: datetime, until: datetime) -> wire.Usage:
    total = wire.Usage(since=since, until=until)
    # Leaves out those that were gone, with all their snapshots, before the period began.
    relevant = """
        stream_id IN (
            SELECT stream_id FROM events WHERE tenant_id = $1 AND position > 0 GROUP BY stream_id
            HAVING min(at) < $3 AND (
                max(at) >= $2 OR NOT bool_or(type = 'sandbox.deleted')
                OR count(*) FILTER (WHERE type = 'snapshot.created')
                    > count(*) FILTER (WHERE type = 'snapshot.deleted')
            )
        )
    """
    async with store.pool.acquire() as connection, connection.transaction():
        async for history in histories(connection, relevant, tenant_id, since, until):
            add_usage(total, history)
        total.cpu_seconds = await connection.fetchval(
            """
            SELECT coalesce(sum((data->'cpu_seconds')::numeric), 0)::float8 FROM activity
            WHERE tenant_id = $1 AND position > 0 AND type = 'usage.sampled'
                AND at >= $2 AND at < $3
            """,
            *(tenant_id, since, until),
        )
        total.cpu_seconds_are_whole = await connection.fetchval(
            """
            SELECT expired_position = 0 OR EXISTS (
                SELECT FROM activity WHERE tenant_id = $1 AND position > 0 AND at <= $2
            ) FROM tenants WHERE id = $1
            """,
            *(tenant_id, since),
        )
    for field in ("vcpu_seconds", "memory_gib_seconds", "storage_gib_seconds"):
        setattr(total, field, round(getattr(total, field), 3))
    return total


def period(since: str | None, until: str | None, now: datetime) -> tuple[datetime, datetime]:
    """It never reaches into the future. A time without a zone is in UTC."""
    end = min(_moment("until", until) or now, now)
    just_before = end - timedelta.resolution
    start = _moment("since", since) or datetime(just_before.year, just_before.month, 1, tzinfo=UTC)
    if start > end:
        raise Refusal(Code.INVALID_REQUEST, "since: must lie before until, and in the past")
    return start, end


def _moment(field: str, text: str | None) -> datetime | None:
    if text is None:
        return None
    with suppress(ValueError):
        if 1970 <= (moment := datetime.fromisoformat(text)).year < 9999:
            return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise Refusal(Code.INVALID_REQUEST, f"{field}: write 2030-01-31, or 2030-01-31T12:00:00Z")
