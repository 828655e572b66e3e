"""What this region knows of the others: their claims to sandboxes, and which of them are lost."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from sandlot_shared.domain import events
from sandlot_shared.domain.ownership import Claim
from sandlot_shared.domain.replica.state import replica_id_of
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit, history
from sandlot_shared.store.statements import Statement

CLAIMS_AT_ONCE = 1000


class Cursor(Struct, frozen=True):
    """A place in a region's claims. It holds only in the database that gave it out."""

    database_id: str | None = None
    position: int = 0


class Whereabouts(NamedTuple):
    is_here: bool
    elsewhere: str | None
    """The region with the highest claim that is known, if the sandbox has left its home."""
    coming_from: str | None
    """The region that is moving it here."""


class Named(NamedTuple):
    sandbox_id: str
    has_left: bool


async def whereabouts(store: Store, sandbox_id: str) -> Whereabouts:
    (row,) = await store.pool.fetch(
        """
        WITH own AS (SELECT document->'departure' AS departure FROM sandboxes WHERE id = $1)
        SELECT EXISTS (SELECT FROM own WHERE departure->>'region' IS NULL), (
            SELECT region FROM (
                SELECT ownership_epoch, region FROM sandbox_claims WHERE sandbox_id = $1
                UNION ALL
                SELECT (departure->>'ownership_epoch')::integer, departure->>'region' FROM own
            ) AS claims
            WHERE region IS NOT NULL ORDER BY ownership_epoch DESC, region DESC LIMIT 1
        ), (SELECT region FROM replicas WHERE id = $2 AND is_moving)
        """,
        *(sandbox_id, replica_id_of(sandbox_id)),
    )
    return Whereabouts(*row)


async def named(store: Store, tenant_id: str, name: str) -> Named | None:
    """The sandbox of this name that is here, or else the newest that has left."""
    row = await store.pool.fetchrow(
        """
        SELECT id, false AS has_left, created_at FROM sandboxes
        WHERE tenant_id = $1 AND name = $2 AND state <> 'deleted'
        UNION ALL SELECT id, true, created_at FROM sandboxes
        WHERE tenant_id = $1 AND name = $2 AND document->>'departure' IS NOT NULL
        ORDER BY has_left, created_at DESC LIMIT 1
        """,
        *(tenant_id, name),
    )
    return Named(row[0], row[1]) if row else None


async def last_restore(store: Store) -> int:
    """A number that each restore of this database raises."""
    return int(await store.pool.fetchval("SELECT coalesce(max(start_position), 0) FROM epochs"))


async def own_claims(store: Store, after: Cursor) -> tuple[list[Claim], Cursor]:
    """One for each arrival in this region."""
    await history.number_committed(store)
    position = after.position if after.database_id == store.database_id else 0
    rows = await store.pool.fetch(
        f"""
        SELECT stream_id, tenant_id, (data->'ownership_epoch')::integer, position FROM events
        WHERE type = 'sandbox.arrived' AND position > $1 ORDER BY position LIMIT {CLAIMS_AT_ONCE}
        """,
        position,
    )
    claims = [Claim(row[0], row[1], row[2], store.region) for row in rows]
    return claims, Cursor(store.database_id, rows[-1]["position"] if rows else position)


async def cursor_of(store: Store, region: str) -> tuple[Cursor, bool]:
    """Also whether the region has been heard to the end since this database was last restored."""
    query = "SELECT database_id, position, heard_by FROM peer_regions WHERE name = $1"
    row = await store.pool.fetchrow(query, region)
    return (Cursor(row[0], row[1]), row[2] == store.database_id) if row else (Cursor(), False)


async def save_claims(store: Store, region: str, claims: Sequence[Claim], cursor: Cursor) -> None:
    await store.pool.execute(
        """
        WITH saved AS (
            INSERT INTO sandbox_claims AS old
            SELECT DISTINCT ON (sandbox_id) *
            FROM jsonb_populate_recordset(NULL::sandbox_claims, $2) AS claim
            WHERE NOT EXISTS (SELECT FROM erasures WHERE tenant_id = claim.tenant_id)
            ORDER BY sandbox_id, ownership_epoch DESC
            ON CONFLICT (sandbox_id) DO UPDATE
            SET (ownership_epoch, region) = (excluded.ownership_epoch, excluded.region)
            WHERE (excluded.ownership_epoch, excluded.region) > (old.ownership_epoch, old.region)
        )
        INSERT INTO peer_regions AS old (name, database_id, position, heard_by)
        VALUES ($1, $3, $4, $5) ON CONFLICT (name) DO UPDATE
        SET (database_id, position, heard_by) = ($3, $4, coalesce($5, old.heard_by))
        """,
        *(region, claims, cursor.database_id, cursor.position),
        store.database_id if len(claims) < CLAIMS_AT_ONCE else None,
    )


async def possible_owners(store: Store, sandbox_id: str, regions: Sequence[str]) -> list[str]:
    """Those of the regions that may have come to own the sandbox without this one's knowledge.

    One is the region with its replica. After a restore, any may own what the backup held.
    """
    rows = await store.pool.fetch(
        """
        SELECT region FROM replications WHERE sandbox_id = $1 AND region = ANY($2)
        UNION SELECT region FROM unnest($2::text[]) AS region
        WHERE NOT EXISTS (SELECT FROM peer_regions WHERE name = region AND heard_by = $3)
            AND (SELECT position FROM events WHERE stream_id = $1 ORDER BY version LIMIT 1)
                < (SELECT max(start_position) FROM epochs)
        """,
        *(sandbox_id, regions, store.database_id),
    )
    return [row[0] for row in rows]


async def lost_regions(store: Store) -> set[str]:
    return {row[0] for row in await store.pool.fetch("SELECT name FROM peer_regions WHERE is_lost")}


async def suspect(store: Store, region: str) -> None:
    await store.pool.execute(
        """
        INSERT INTO peer_regions (name, is_suspected) VALUES ($1, true)
        ON CONFLICT (name) DO UPDATE SET is_suspected = true
        """,
        region,
    )


async def mark_lost(store: Store, region: str, actor: str | None) -> bool:
    """False if the region has been heard since it was suspected."""
    mark = """
        UPDATE peer_regions SET is_lost = true
        WHERE name = $1 AND is_suspected AND NOT is_lost RETURNING name
    """
    change = Statement(mark, (region,))
    await audit.commit(store, change, audit.OPERATOR, events.RegionLost(region), actor)
    return region in await lost_regions(store)


async def mark_heard(store: Store, region: str) -> None:
    """It waits for the takeovers that are being committed, and no more can follow."""
    clear = """
        UPDATE peer_regions SET is_suspected = false
        WHERE name = $1 AND is_suspected AND NOT is_lost
    """
    await store.pool.execute(clear, region)
    back = """
        UPDATE peer_regions SET (is_suspected, is_lost) = (false, false)
        WHERE name = $1 AND is_lost RETURNING name
    """
    change = Statement(back, (region,))
    if await audit.commit(store, change, audit.OPERATOR, events.RegionReturned(region), None):
        await store.pool.execute("UPDATE replications SET due_at = now() WHERE region = $1", region)


def is_lost(region: str) -> Statement:
    """The guard of a takeover."""
    lost = "SELECT FROM peer_regions WHERE name = $1 AND is_lost FOR SHARE"
    return Statement(f"require(EXISTS ({lost}), 'region_is_lost')", (region,))
