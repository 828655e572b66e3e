"""What a tenant has used in a period. A report reads only the spans and the days that it covers."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, TypeVar

import asyncpg

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.store.database import Store
from sandlot_shared.store.projections import metering

F = TypeVar("F", bound=wire.UsageFigures)

_BY_SUBJECT = """
    SELECT used.*, meter.* FROM (
        SELECT subject, bool_or(is_held) AS is_held, sum(cpu) AS cpu, sum(vcpu) AS vcpu,
            sum(memory) AS memory, sum(storage) AS storage
        FROM (
            SELECT subject, true AS is_held, 0 AS cpu, span_s * cpus AS vcpu,
                span_s * memory_mib AS memory, span_s * stored_bytes AS storage
            FROM usage_spans,
                LATERAL (SELECT extract(epoch FROM least(until, $3) - greatest(since, $2))::numeric)
                    AS overlap (span_s)
            WHERE tenant_id = $1 AND until > $2 AND since < $3 AND $2 < $3
            UNION ALL
            SELECT subject, false, CASE WHEN day > first_day AND day < last_day THEN seconds ELSE (
                SELECT sum(sample) FROM unnest(sampled_at, samples) AS sampled (at, sample)
                WHERE at >= $2 AND at < $3
            ) END, 0, 0, 0
            FROM usage_cpu, (
                SELECT ($2 AT TIME ZONE 'UTC')::date, ($3 AT TIME ZONE 'UTC')::date
            ) AS period (first_day, last_day)
            WHERE tenant_id = $1 AND day BETWEEN first_day AND last_day
        ) AS amounts
        WHERE cpu IS NOT NULL GROUP BY subject
    ) AS used LEFT JOIN LATERAL (
        SELECT is_sandbox, metadata FROM usage_meters WHERE subject = used.subject LIMIT 1
    ) AS meter ON true
"""
_SUMS = """
    count(*) FILTER (WHERE is_held AND is_sandbox) AS sandboxes,
    coalesce(sum(cpu), 0)::float8 AS cpu_seconds,
    coalesce(sum(vcpu), 0)::float8 AS vcpu_seconds,
    coalesce(sum(memory), 0)::float8 / 1024 AS memory_gib_seconds,
    coalesce(sum(storage), 0)::float8 / 2 ^ 30 AS storage_gib_seconds
"""
TOTAL = f"""
    SELECT {_SUMS}, NOT EXISTS (
        SELECT FROM usage_cursors WHERE tenant_id = $1 AND cpu_whole_since > $2
    ) AS are_whole
    FROM ({_BY_SUBJECT}) AS subjects
"""
# A part's place goes into a cursor, so a long value is cut and told apart by its digest.
_PARTS = f"""
    SELECT * FROM (
        SELECT key, coalesce(left(key, 64) || ' ' || md5(key), ' ') COLLATE "C" AS place, {_SUMS}
        FROM (
            SELECT *,
                CASE WHEN $4::text IS NULL THEN subject ELSE metadata->>$4 END COLLATE "C" AS key
            FROM ({_BY_SUBJECT}) AS subjects
        ) AS keyed
        GROUP BY key
    ) AS parts
    WHERE place > $5 ORDER BY place LIMIT $6
"""


class Part(NamedTuple):
    place: str
    """The parts are in the order of their places."""
    usage: wire.UsagePart


async def usage_of(store: Store, tenant_id: str, since: datetime, until: datetime) -> wire.Usage:
    await metering.catch_up(store, tenant_id)
    (row,) = await store.pool.fetch(TOTAL, tenant_id, since, until)
    total = wire.Usage(since=since, until=until, cpu_seconds_are_whole=row["are_whole"])
    return _with_figures(total, row, digits=3)


async def parts_of(
    store: Store,
    tenant_id: str,
    total: wire.Usage,
    metadata_key: str | None,
    *,
    after: str = "",
    limit: int,
) -> list[Part]:
    """Splits a total by the values of a metadata key, or without one by sandbox."""
    period = total.since, total.until
    rows = await store.pool.fetch(_PARTS, tenant_id, *period, metadata_key, after, limit)
    # More digits than the total has, or the rounding of many parts would show in their sum.
    return [Part(e["place"], _with_figures(wire.UsagePart(key=e["key"]), e, 9)) for e in rows]


def _with_figures(figures: F, row: asyncpg.Record, digits: int) -> F:
    figures.sandboxes, figures.cpu_seconds = row["sandboxes"], row["cpu_seconds"]
    for field in ("vcpu_seconds", "memory_gib_seconds", "storage_gib_seconds"):
        setattr(figures, field, round(row[field], digits))
    return figures


def period_of(since: str | None, until: str | None, now: datetime) -> tuple[datetime, datetime]:
    """The period never reaches into the future. A time without a zone is in UTC."""
    end = min(parse_moment("until", until) or now, now)
    just_before = end - timedelta.resolution
    start = parse_moment("since", since) or datetime(
        just_before.year, just_before.month, 1, tzinfo=UTC
    )
    if start > end:
        raise RequestError(Code.INVALID_REQUEST, "since: must lie before until, and in the past")
    return start, end


def parse_moment(field: str, text: str | None) -> datetime | None:
    if text is None:
        return None
    with suppress(ValueError):
        if 1970 <= (moment := datetime.fromisoformat(text)).year < 9999:
            return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise RequestError(Code.INVALID_REQUEST, f"{field}: write 2030-01-31, or 2030-01-31T12:00:00Z")
