"""The layers that an earlier release stored in clear, and the progress of their encryption.

A clear manifest is accepted only for a layer that is listed here as not yet encrypted.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from sandlot_shared.protocol.transfers import Encrypted
from sandlot_shared.store.database import Store

_RESEND_AFTER = timedelta(seconds=20)
_RETRY_AFTER = timedelta(minutes=5)


class Family(NamedTuple):
    """A family's layers that are listed here, and the worker that is to encrypt them."""

    worker_id: str
    tenant_id: str
    family: str
    layers: list[str]
    clear: list[str]
    in_use: list[str]


class Remainder(NamedTuple):
    tenant: str
    family: str
    layers: int
    error: str | None


async def among(store: Store, layer_ids: Sequence[str]) -> tuple[str, ...]:
    """Those of the layers whose manifests may be in clear."""
    query = "SELECT layer_id FROM clear_layers WHERE layer_id = ANY($1) AND NOT is_encrypted"
    return tuple(row[0] for row in await store.pool.fetch(query, layer_ids))


async def add(store: Store, layer_id: str) -> None:
    """Lists a layer that a snapshotter of an earlier release has just stored.

    Only a layer that is still being stored is added, so a late duplicate of the report cannot
    bring back one that has been encrypted since.
    """
    await store.pool.execute(
        """
        INSERT INTO clear_layers (layer_id, tenant_id, family)
        SELECT layer_id, tenant_id, family
        FROM layer_uses, LATERAL (
            SELECT tenant_id FROM events WHERE stream_id = holder_id COLLATE "C" LIMIT 1
        ) AS holder
        WHERE layer_id = $1 AND NOT stored ON CONFLICT DO NOTHING
        """,
        layer_id,
    )


async def count(store: Store) -> int:
    return int(await store.pool.fetchval("SELECT count(*) FROM clear_layers"))


async def remainder(store: Store) -> list[Remainder]:
    """A row for each family, with the failing ones first."""
    rows = await store.pool.fetch(
        """
        SELECT name, family, count(*), max(error)
        FROM clear_layers JOIN tenants ON tenants.id = tenant_id
        GROUP BY name, family ORDER BY max(error) IS NULL, name, family
        """
    )
    return [Remainder(*row) for row in rows]


async def assign(store: Store, worker_ids: Sequence[str]) -> list[Family]:
    """Gives each of these workers one family at a time. Returns the families whose order is due.

    A family stays with its worker until that reports, or is no longer among `worker_ids`.
    """
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute(_LOCK)
        await connection.execute(
            "UPDATE clear_layers SET worker_id = NULL, due_at = now() "
            "WHERE worker_id IS NOT NULL AND worker_id <> ALL($1)",
            worker_ids,
        )
        await connection.execute(_ASSIGN, worker_ids)
        return [Family(*row) for row in await connection.fetch(_TAKE_DUE, _RESEND_AFTER)]


async def record(store: Store, report: Encrypted) -> None:
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute(_LOCK)
        await connection.execute(_FINISH, report.family, report.cleaned)
        await connection.execute(
            """
            UPDATE clear_layers SET is_encrypted = is_encrypted OR layer_id = ANY($2),
                worker_id = NULL, error = $3,
                due_at = CASE WHEN $3::text IS NULL THEN now() ELSE now() + $4::interval END
            WHERE family = $1
            """,
            *(report.family, report.encrypted, report.error, _RETRY_AFTER),
        )


# Schedulers take turns, so that no two assign the same family or the same worker.
_LOCK = "SELECT pg_advisory_xact_lock(hashtext('sandlot.clear_layers'))"
# A family waits for the listed layers that are still being stored.
_ASSIGN = """
    WITH idle AS (
        SELECT id, row_number() OVER () AS n FROM unnest($1::text[]) AS id
        WHERE id NOT IN (SELECT worker_id FROM clear_layers WHERE worker_id IS NOT NULL)
    ), waiting AS (
        SELECT family, row_number() OVER (ORDER BY max(due_at), family) AS n FROM clear_layers
        GROUP BY family HAVING count(worker_id) = 0 AND max(due_at) <= now()
            AND NOT bool_or(layer_id IN (SELECT layer_id FROM layer_uses WHERE NOT stored))
    )
    UPDATE clear_layers SET worker_id = idle.id FROM idle JOIN waiting USING (n)
    WHERE clear_layers.family = waiting.family
"""
_TAKE_DUE = """
    WITH due AS (
        UPDATE clear_layers SET due_at = now() + $1::interval
        WHERE worker_id IS NOT NULL AND due_at <= now() RETURNING worker_id, family
    )
    SELECT due.worker_id, tenant_id, family, array_agg(layer_id),
        coalesce(array_agg(layer_id) FILTER (WHERE NOT is_encrypted), '{}'),
        coalesce(array_agg(layer_id) FILTER (WHERE EXISTS (
            SELECT FROM layer_uses WHERE layer_id = clear_layers.layer_id
        )), '{}')
    FROM (SELECT DISTINCT * FROM due) AS due JOIN clear_layers USING (family)
    GROUP BY due.worker_id, tenant_id, family
"""
# The encryption may have written into a dead layer's folder after it was collected, or made the
# collector keep chunks there. So each dead layer is collected once more.
_FINISH = """
    WITH finished AS (
        DELETE FROM clear_layers WHERE family = $1 AND layer_id = ANY($2) RETURNING *
    )
    INSERT INTO released_layers
        (layer_id, tenant_id, family, public_layers, stored, released_at, look_at)
    SELECT layer_id, tenant_id, family, '{}', false, now(), now() FROM finished
    WHERE NOT EXISTS (SELECT FROM layer_uses WHERE layer_id = finished.layer_id) ORDER BY layer_id
    ON CONFLICT (layer_id) DO UPDATE SET look_at = now()
"""
