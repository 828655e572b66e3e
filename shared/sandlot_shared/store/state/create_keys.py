"""What regions need to know of each other's creates, to leave one sandbox for each key."""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from sandlot_shared.domain.events import CreateDuplicated
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit
from sandlot_shared.store.log.idempotency import Claim
from sandlot_shared.store.statements import Statement, for_rows

ROUTING_S = 10

# Either way, because the clock may have jumped back.
_IS_RECENT = f"abs(extract(epoch FROM now() - create_routings.began_at)) < {ROUTING_S}"
# A caller has done something that took the sandbox's id. To delete it is not to use it.
_IS_IN_USE = """
    EXISTS (
        SELECT FROM unnest(sandbox_ids) AS made (id)
        WHERE EXISTS (SELECT FROM commands WHERE sandbox_id = made.id AND actor IS NOT NULL)
            OR EXISTS (SELECT FROM links WHERE sandbox_id = made.id)
            OR EXISTS (
                SELECT FROM activity
                WHERE stream_id = made.id AND position IS NOT NULL AND type = 'file.transferred'
            )
            OR EXISTS (
                SELECT FROM events WHERE stream_id = made.id AND actor IS NOT NULL AND (
                    type = 'sandbox.updated'
                    OR type = 'operation.requested' AND data->>'kind' NOT IN ('create', 'delete')
                )
            )
    )
"""


class Standing(Struct, frozen=True):
    """How one region has served a key."""

    region: str
    fingerprint: str
    attempt: int
    doubts: int
    asked_at: datetime
    was_heard: bool
    gave_way_to: str | None
    is_in_use: bool
    sandbox_ids: list[str] = []


class GivenUp(NamedTuple):
    tenant_id: str
    sandbox_ids: list[str]
    operation_id: str


def digest(tenant_id: str, key: str) -> str:
    return hashlib.sha256(f"{tenant_id} {key}".encode()).hexdigest()


def noting(
    claim: Claim, fingerprint: str, sandbox_ids: Sequence[str], attempt: int, doubts: int
) -> Statement:
    """Goes with the statement that takes the key, which is the one to fail if it is taken."""
    insert = """
        INSERT INTO create_keys (digest, tenant_id, key, fingerprint, sandbox_ids, attempt, doubts)
        SELECT item->>0, item->>1, item->>2, item->>3,
            ARRAY(SELECT jsonb_array_elements_text(item->4)), (item->5)::integer, (item->6)::integer
        FROM jsonb_array_elements($1) AS item ON CONFLICT DO NOTHING
    """
    names = _digest_of(claim), claim.tenant_id, claim.key
    return for_rows(insert, [(*names, fingerprint, sandbox_ids, attempt, doubts)])


async def note_repeat(store: Store, claim: Claim, attempt: int, doubts: int) -> None:
    await store.pool.execute(
        """
        UPDATE create_keys SET attempt = greatest(attempt, $2), doubts = greatest(doubts, $3),
            asked_at = now(), was_heard = true
        WHERE digest = $1
        """,
        *(_digest_of(claim), attempt, doubts),
    )


async def note_unheard(store: Store, claim: Claim) -> None:
    update = "UPDATE create_keys SET was_heard = false WHERE digest = $1"
    await store.pool.execute(update, _digest_of(claim))


async def standings(store: Store, digests: Sequence[str]) -> dict[str, Standing]:
    rows = await store.pool.fetch(
        f"""
        SELECT digest, fingerprint, attempt, doubts, asked_at, was_heard, gave_way_to, {_IS_IN_USE},
            sandbox_ids
        FROM create_keys WHERE digest = ANY($1)
        """,
        digests,
    )
    return {row[0]: Standing(store.region, *row[1:]) for row in rows}


async def uncompared(store: Store, region: str, limit: int) -> list[str]:
    query = """
        SELECT digest FROM create_keys
        WHERE compared_with IS NOT NULL AND $1 <> ALL(compared_with) LIMIT $2
    """
    return [row[0] for row in await store.pool.fetch(query, region, limit)]


async def note_compared(
    store: Store, region: str, digests: Sequence[str], others: Sequence[str]
) -> None:
    await store.pool.execute(
        """
        UPDATE create_keys SET compared_with = CASE
            WHEN NOT array_append(compared_with, $1) @> $3 THEN array_append(compared_with, $1) END
        WHERE digest IN (
            SELECT digest FROM create_keys WHERE digest = ANY($2) AND compared_with IS NOT NULL
            ORDER BY digest FOR UPDATE
        )
        """,
        *(region, digests, others),
    )


async def keep(store: Store, digest: str, against: str) -> bool:
    """Promises never to give way to that region. False if it has given way already."""
    update = """
        UPDATE create_keys SET kept_against = array_append(array_remove(kept_against, $2), $2)
        WHERE digest = $1 AND gave_way_to IS NULL RETURNING true
    """
    return bool(await store.pool.fetchval(update, digest, against))


async def give_way(store: Store, digest: str, to: str) -> GivenUp | None:
    """What is to be deleted, also when it is repeated. None if it must stay."""
    row = await store.pool.fetchrow(
        f"""
        UPDATE create_keys SET gave_way_to = coalesce(gave_way_to, $2)
        WHERE digest = $1 AND $2 <> ALL(kept_against) AND NOT {_IS_IN_USE}
        RETURNING tenant_id, sandbox_ids, (
            SELECT operation_id FROM idempotency_keys AS taken
            WHERE (taken.tenant_id, taken.key) = (create_keys.tenant_id, create_keys.key)
        )
        """,
        *(digest, to),
    )
    return GivenUp(*row) if row else None


async def note_both_stay(store: Store, digest: str, theirs: Standing) -> None:
    """Tells the tenant, once for each other region."""
    query = "SELECT tenant_id, sandbox_ids FROM create_keys WHERE digest = $1"
    if row := await store.pool.fetchrow(query, digest):
        update = """
            UPDATE create_keys SET stays_beside = array_append(stays_beside, $2)
            WHERE digest = $1 AND $2 <> ALL(stays_beside) RETURNING true
        """
        event = CreateDuplicated(tuple(row[1]), theirs.region, tuple(theirs.sandbox_ids))
        await audit.commit(store, Statement(update, (digest, theirs.region)), row[0], event, None)


async def begin_routing(store: Store, digest: str) -> bool:
    """False if another request of this region is routing the key."""
    insert = f"""
        INSERT INTO create_routings (digest) VALUES ($1)
        ON CONFLICT (digest) DO UPDATE SET began_at = now() WHERE NOT {_IS_RECENT} RETURNING true
    """
    return bool(await store.pool.fetchval(insert, digest))


async def end_routing(store: Store, digest: str) -> None:
    await store.pool.execute("DELETE FROM create_routings WHERE digest = $1", digest)


async def being_routed(store: Store, digests: Sequence[str]) -> set[str]:
    query = f"SELECT digest FROM create_routings WHERE digest = ANY($1) AND {_IS_RECENT}"
    return {row[0] for row in await store.pool.fetch(query, digests)}


async def prune_routings(store: Store) -> None:
    await store.pool.execute(f"DELETE FROM create_routings WHERE NOT {_IS_RECENT}")


def _digest_of(claim: Claim) -> str:
    return digest(claim.tenant_id, claim.key)
