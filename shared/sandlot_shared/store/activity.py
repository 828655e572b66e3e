"""What happens inside sandboxes, as their workers report it. It joins the history, and expires."""

from sandlot_shared.events import SCHEMA_VERSION
from sandlot_shared.messages import Noted
from sandlot_shared.store.database import Store


async def append(store: Store, worker_id: str, batch: list[Noted]) -> None:
    """A worker can speak only of sandboxes that were last placed on it."""
    await store.pool.execute(
        """
        INSERT INTO activity (id, stream_id, tenant_id, type, schema_version, at, data)
        SELECT sandboxes.id || ':' || (noted->>'id'), sandboxes.id, tenant_id,
            noted->'event'->>'type', $2, (noted->>'at')::timestamptz, noted->'event'
        FROM jsonb_array_elements($3) WITH ORDINALITY AS batch (noted, place)
        JOIN sandboxes ON sandboxes.id = noted->>'sandbox_id' AND document->>'worker_id' = $1
        ORDER BY place
        ON CONFLICT (id) DO NOTHING
        """,
        worker_id,
        SCHEMA_VERSION,
        batch,
    )
    for announce in store.after_append:
        await announce()


async def forget_old(store: Store, age_s: float) -> None:
    await store.pool.execute(
        "DELETE FROM activity WHERE at < now() - make_interval(secs => $1)"
        " AND position <= (SELECT published_position FROM cell)",
        age_s,
    )
