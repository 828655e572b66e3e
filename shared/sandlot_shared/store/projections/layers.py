"""Which layers are in use, and which have become garbage.

A resource comes to use a layer only by making it, or by borrowing it from one that uses it. So a
layer that nothing uses stays unused, and what `next_garbage` calls dead is dead for good. A layer
that a backup names counts as live until that backup is released.
"""

from collections.abc import Sequence
from datetime import timedelta

from sandlot_shared.domain.decider import Resource
from sandlot_shared.protocol.transfers import Collect, Collected
from sandlot_shared.store.database import Store
from sandlot_shared.store.statements import Statement, for_rows

# How long an order to collect may go unanswered before it is given again.
_RESEND_AFTER = timedelta(seconds=30)
# Releasing a backup makes its layers due at once. This covers a release that raced with a sweep.
_RECHECK_BACKED_UP_AFTER = timedelta(days=1)
_FAMILIES_AT_ONCE = 50

# Each row is a holder or a tenant, and a `LayerUse`.
_USES = """
    jsonb_array_elements($1) AS item,
    jsonb_to_record(item->1) AS use (id text, family text, public_layers text[], stored boolean)
"""
_TAKE = f"""
    INSERT INTO layer_uses (layer_id, holder_id, family, public_layers, stored)
    SELECT id, item->>0, family, public_layers, stored FROM {_USES}
    ON CONFLICT (layer_id, holder_id) DO UPDATE
    SET public_layers = excluded.public_layers, stored = excluded.stored
"""
# Each row is a holder and a layer. The subquery makes each one a probe of the index.
_END = """
    DELETE FROM layer_uses WHERE ctid = ANY(ARRAY(
        SELECT (SELECT ctid FROM layer_uses WHERE holder_id = item->>0 AND layer_id = item->>1)
        FROM jsonb_array_elements($1) AS item
    ))
"""
# In one order, so that two resources that release the same layers cannot deadlock.
_RELEASE = f"""
    INSERT INTO released_layers
    SELECT DISTINCT ON (id) id, item->>0, family, public_layers, stored, now(), now() FROM {_USES}
    ORDER BY id, stored DESC
    ON CONFLICT (layer_id) DO UPDATE SET released_at = now(), look_at = now(),
        public_layers = excluded.public_layers, stored = excluded.stored
"""
_BORROW = """
    bool_and(require(EXISTS (
        SELECT FROM layer_uses WHERE holder_id = item->>0 AND layer_id = item->>1 FOR KEY SHARE
    ), '{}'))
    FROM (SELECT DISTINCT jsonb_array_elements($1)) AS loan (item)
"""


def rows(before: Resource | None, after: Resource) -> list[Statement]:
    old, new = before.layer_uses if before else {}, after.layer_uses
    statements: list[Statement] = []
    if taken := [use for use in new.values() if old.get(use.id) != use]:
        statements.append(for_rows(_TAKE, [(after.id, use) for use in taken]))
    if released := [use for use in old.values() if use.id not in new]:
        statements.append(for_rows(_END, [(after.id, use.id) for use in released]))
        statements.append(for_rows(_RELEASE, [(after.tenant_id, use) for use in released]))
    return statements


def borrow(lender_id: str, layer_id: str, constraint: str = "layer_is_held") -> Statement:
    """A guard that keeps the lender from releasing the layer until the new use is committed."""
    return for_rows(_BORROW.format(constraint), [(lender_id, layer_id)])


async def unused(store: Store, layer_ids: Sequence[str]) -> list[str]:
    if not layer_ids:
        return []
    rows = await store.pool.fetch(
        """
        SELECT id FROM unnest($1::text[]) AS id
        WHERE NOT EXISTS (SELECT FROM layer_uses WHERE layer_id = id)
        """,
        layer_ids,
    )
    return [row["id"] for row in rows]


async def next_garbage(store: Store, grace: timedelta) -> list[Collect]:
    """An order for each family that has let go of a layer at least `grace` ago."""
    # One statement, so that the live and the dead of a family are of the same moment.
    rows = await store.pool.fetch(
        """
        WITH due AS (
            UPDATE released_layers SET look_at = CASE
                WHEN EXISTS (SELECT FROM layer_uses WHERE layer_id = released_layers.layer_id)
                THEN NULL
                WHEN layer_id IN (
                    SELECT layer_id FROM backup_layers WHERE family = released_layers.family
                )
                THEN now() + $4::interval ELSE now() + $2::interval END
            WHERE released_at <= now() - $1::interval AND layer_id IN (
                SELECT layer_id FROM released_layers
                WHERE look_at <= now() AND released_at <= now() - $1::interval
                    AND NOT EXISTS (SELECT FROM backups WHERE pauses_collection_until > now())
                LIMIT $3 FOR UPDATE SKIP LOCKED
            )
            RETURNING tenant_id, family, look_at
        )
        SELECT tenant_id, family, live, stored,
            ARRAY(SELECT layer_id FROM released_layers WHERE family = families.family) AS released
        FROM (
            SELECT DISTINCT tenant_id, family FROM due WHERE look_at = now() + $2::interval
        ) AS families,
        LATERAL (
            SELECT coalesce(array_agg(layer_id), '{}') AS live,
                coalesce(array_agg(layer_id) FILTER (WHERE stored), '{}') AS stored
            FROM (
                SELECT layer_id, stored FROM layer_uses WHERE family = families.family
                UNION SELECT layer_id, true FROM backup_layers WHERE family = families.family
                UNION SELECT layer_id, stored FROM released_layers
                WHERE family = families.family AND released_at > now() - $1::interval
            ) AS kept
        ) AS lists
        """,
        grace,
        _RESEND_AFTER,
        _FAMILIES_AT_ONCE,
        _RECHECK_BACKED_UP_AFTER,
    )
    return [
        Collect(
            tenant_id=row["tenant_id"],
            family=row["family"],
            live=row["live"],
            stored=row["stored"],
            dead=sorted(set(row["released"]) - set(row["live"])),
            database_id=store.database_id,
        )
        for row in rows
    ]


async def record_public(store: Store, layer_ids: Sequence[str]) -> None:
    await store.pool.execute(
        "INSERT INTO public_layers SELECT unnest($1::text[]), now() ON CONFLICT DO NOTHING",
        layer_ids,
    )


async def public_garbage(store: Store, grace: timedelta) -> Collect | None:
    """Public layers that no stored layer has depended on, and no worker has held, for `grace`.

    A worker that holds one may build on it at any moment, also while it is silent.
    """
    rows = await store.pool.fetch(
        """
        WITH needed AS (
            UPDATE public_layers SET needed_at = now() WHERE id IN (
                SELECT unnest(public_layers) FROM layer_uses
                UNION SELECT unnest(public_layers) FROM released_layers
                UNION SELECT unnest(public_layers) FROM backups
                UNION SELECT jsonb_array_elements_text(status->'public_layers') FROM workers
            )
            RETURNING id
        )
        SELECT id, id IN (SELECT id FROM needed) OR needed_at > now() - $1::interval AS live
        FROM public_layers
        """,
        grace,
    )
    live, dead = ([row["id"] for row in rows if row["live"] == kept] for kept in (True, False))
    if not dead:
        return None
    return Collect(tenant_id=None, family=None, live=live, dead=dead, database_id=store.database_id)


async def record_collected(store: Store, report: Collected, upload_time: timedelta) -> None:
    """Forgets the layers that a snapshotter has collected.

    A layer that was abandoned before it was stored may still be uploading. It is therefore
    collected again and again, until `upload_time` has passed.
    """
    await store.pool.execute(
        """
        WITH settled AS (
            SELECT layer_id, layer_id = ANY($2) AS emptied FROM released_layers
            WHERE layer_id = ANY($1) AND (stored OR released_at < now() - $3::interval)
        ), forgotten AS (
            DELETE FROM released_layers
            WHERE layer_id IN (SELECT layer_id FROM settled WHERE emptied)
        ), forgotten_public AS (
            DELETE FROM public_layers WHERE id = ANY($2)
        )
        UPDATE released_layers SET look_at = NULL
        WHERE layer_id IN (SELECT layer_id FROM settled WHERE NOT emptied)
        """,
        report.dead,
        report.emptied,
        upload_time,
    )
