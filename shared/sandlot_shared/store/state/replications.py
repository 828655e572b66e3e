"""For each sandbox, the one region that may have its replica, and when to talk to that region.

A row is written with the event that first wants a replica. It changes its region, or goes, only
once that region has said that it keeps nothing, or is declared lost. `due_at` only paces the work.
"""

from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple

from sandlot_shared.domain.events import Original
from sandlot_shared.domain.sandbox import Sandbox, moves
from sandlot_shared.store.database import Store
from sandlot_shared.store.statements import Statement

# A replica that is current is still looked at this often, which also carries new history over.
LONGEST_PAUSE = timedelta(minutes=15)

# A caller waits for a move, so it goes first.
_DUE_AT = "CASE WHEN $3 THEN '-infinity' ELSE now() END"
_WANT = f"""
    INSERT INTO replications (sandbox_id, version, due_at, tenant_id, region)
    VALUES ($1, $2, {_DUE_AT}, $4, $5)
    ON CONFLICT (sandbox_id) DO UPDATE SET (version, due_at) = (excluded.version, excluded.due_at)
"""
_END = f"UPDATE replications SET (version, due_at) = ($2, {_DUE_AT}) WHERE sandbox_id = $1"
_UNCHANGED = "sandbox_id = $1 AND region = $2 AND version = $3"


class Replication(NamedTuple):
    sandbox_id: str
    region: str
    version: int
    failures: int


def rows(before: Sandbox | None, after: Sandbox) -> list[Statement]:
    if (offered := _offered(after)) == _offered(before):
        return []
    values = after.id, after.version, bool(after.moving_to or after.departure)
    if offered is None:
        return [Statement(_END, values)]
    return [Statement(_WANT, (*values, after.tenant_id, offered[0]))]


def _offered(sandbox: Sandbox | None) -> tuple[str, Original] | None:
    region = moves.wanted_in(sandbox) if sandbox else None
    return (region, moves.original_of(sandbox)) if sandbox and region else None


async def due(store: Store, limit: int, except_ids: Collection[str]) -> list[str]:
    """A row that is due too far ahead was written before the clock went back."""
    rows = await store.pool.fetch(
        """
        SELECT sandbox_id FROM replications
        WHERE (due_at <= now() OR due_at > now() + $1::interval) AND sandbox_id <> ALL($2)
        ORDER BY due_at, random() LIMIT $3
        """,
        *(LONGEST_PAUSE, list(except_ids), limit),
    )
    return [row[0] for row in rows]


async def any_in(store: Store, region: str) -> bool:
    return bool(
        await store.pool.fetchval("SELECT true FROM replications WHERE region = $1 LIMIT 1", region)
    )


async def load(store: Store, sandbox_id: str) -> Replication | None:
    query = "SELECT sandbox_id, region, version, failures FROM replications WHERE sandbox_id = $1"
    row = await store.pool.fetchrow(query, sandbox_id)
    return Replication(*row) if row else None


async def postpone(store: Store, row: Replication, pause: timedelta, failures: int = 0) -> None:
    query = f"UPDATE replications SET due_at = now() + $4, failures = $5 WHERE {_UNCHANGED}"
    await store.pool.execute(query, *row[:3], pause, failures)


async def redirect(store: Store, row: Replication, region: str) -> None:
    query = f"UPDATE replications SET region = $4, failures = 0 WHERE {_UNCHANGED}"
    await store.pool.execute(query, *row[:3], region)


async def finish(store: Store, row: Replication) -> None:
    """If the sandbox has left, the rows that its new owner has taken along go too."""
    await store.pool.execute(
        f"""
        WITH finished AS (DELETE FROM replications WHERE {_UNCHANGED} RETURNING sandbox_id),
        gone AS (
            SELECT id FROM sandboxes
            WHERE id IN (TABLE finished) AND document->>'departure' IS NOT NULL FOR SHARE
        ),
        of_links AS (DELETE FROM links WHERE sandbox_id IN (TABLE gone)),
        of_record AS (DELETE FROM command_records WHERE sandbox_id IN (TABLE gone))
        DELETE FROM commands WHERE sandbox_id IN (TABLE gone) AND ended_at IS NULL
        """,
        *row[:3],
    )
