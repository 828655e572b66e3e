"""Which layers are in use, and which have become garbage.

A sandbox comes to use a layer only by making it, or by borrowing it from a sandbox that uses it. So
a layer that nobody uses stays unused, and what `next_garbage` calls dead is dead for good.
"""

from collections.abc import Sequence
from datetime import timedelta

from sandlot_shared.errors import Code, Refusal
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.store.database import Store
from sandlot_shared.store.pool import Connection
from sandlot_shared.transfers import Collect, Collected

# How long an order to collect may go unanswered before it is given again.
_PATIENCE = timedelta(seconds=30)
_FAMILIES_AT_ONCE = 50


async def write_uses(connection: Connection, before: Sandbox | None, after: Sandbox) -> None:
    old, new = before.layer_uses if before else {}, after.layer_uses
    for use in new.values():
        if old.get(use.id) != use:
            await connection.execute(
                """
                INSERT INTO layer_uses VALUES ($1, $2, $3, $4, $5)
                ON CONFLICT (layer_id, sandbox_id) DO UPDATE SET public_layers = $4, stored = $5
                """,
                use.id,
                after.id,
                use.family,
                use.public_layers,
                use.stored,
            )
    # In one order, so that two sandboxes that release the same layers cannot deadlock.
    for use in (old[layer_id] for layer_id in sorted(old.keys() - new.keys())):
        await connection.execute(
            """
            WITH ended AS (DELETE FROM layer_uses WHERE layer_id = $1 AND sandbox_id = $2)
            INSERT INTO released_layers VALUES ($1, $3, $4, $5, $6, now(), now())
            ON CONFLICT (layer_id) DO UPDATE SET released_at = now(), look_at = now()
            """,
            use.id,
            after.id,
            after.tenant_id,
            use.family,
            use.public_layers,
            use.stored,
        )


async def borrow(connection: Connection, lender_id: str, layer_id: str) -> None:
    """Keeps the lender from letting go until this transaction has recorded the new use."""
    held = await connection.fetchval(
        "SELECT 1 FROM layer_uses WHERE layer_id = $1 AND sandbox_id = $2 FOR KEY SHARE",
        layer_id,
        lender_id,
    )
    if not held:
        raise Refusal(Code.NOT_FOUND, "the snapshot has just been deleted")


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
                THEN NULL ELSE now() + $2::interval END
            WHERE released_at <= now() - $1::interval AND layer_id IN (
                SELECT layer_id FROM released_layers
                WHERE look_at <= now() AND released_at <= now() - $1::interval LIMIT $3
                FOR UPDATE SKIP LOCKED
            )
            RETURNING tenant_id, family, look_at
        )
        SELECT tenant_id, family, live, stored,
            ARRAY(SELECT layer_id FROM released_layers WHERE family = families.family) AS released
        FROM (SELECT DISTINCT tenant_id, family FROM due WHERE look_at IS NOT NULL) AS families,
        LATERAL (
            SELECT coalesce(array_agg(layer_id), '{}') AS live,
                coalesce(array_agg(layer_id) FILTER (WHERE stored), '{}') AS stored
            FROM (
                SELECT layer_id, stored FROM layer_uses WHERE family = families.family
                UNION SELECT layer_id, stored FROM released_layers
                WHERE family = families.family AND released_at > now() - $1::interval
            ) AS kept
        ) AS lists
        """,
        grace,
        _PATIENCE,
        _FAMILIES_AT_ONCE,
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


async def note_public(store: Store, layer_ids: Sequence[str]) -> None:
    await store.pool.execute(
        "INSERT INTO public_layers SELECT unnest($1::text[]), now() ON CONFLICT DO NOTHING",
        layer_ids,
    )


async def public_garbage(store: Store, grace: timedelta) -> Collect | None:
    """Public layers on which no stored layer has rested, and that no worker has held, for `grace`.

    A worker that holds one may build on it at any moment, also while it is silent.
    """
    rows = await store.pool.fetch(
        """
        WITH needed AS (
            UPDATE public_layers SET needed_at = now() WHERE id IN (
                SELECT unnest(public_layers) FROM layer_uses
                UNION SELECT unnest(public_layers) FROM released_layers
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


async def note_collected(store: Store, report: Collected, upload_time: timedelta) -> None:
    """A layer that was given up may still be uploading, so it is collected until that must end."""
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
