"""What happens inside sandboxes, as their workers report it. It joins the history, and expires."""

from sandlot_shared.events import SCHEMA_VERSION
from sandlot_shared.messages import Appended, Noted
from sandlot_shared.store.database import Store

_FORGOTTEN_AT_ONCE = 10_000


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
        await announce(Appended())


async def forget_old(store: Store, age_s: float) -> None:
    """Each tenant keeps how far this has come, so that a reader can be told of a gap."""
    forgotten = _FORGOTTEN_AT_ONCE
    while forgotten == _FORGOTTEN_AT_ONCE:
        forgotten = await store.pool.fetchval(
            """
            WITH gone AS (
                DELETE FROM activity WHERE id IN (
                    SELECT id FROM activity WHERE at < now() - make_interval(secs => $1)
                        AND position <= (SELECT published_position FROM cell)
                    LIMIT $2 FOR UPDATE SKIP LOCKED
                )
                RETURNING tenant_id, position
            ), noted AS (
                UPDATE tenants SET expired_position = greatest(expired_position, highest)
                FROM (SELECT tenant_id, max(position) AS highest FROM gone GROUP BY 1) AS ends
                WHERE id = tenant_id
            )
            SELECT count(*) FROM gone
            """,
            age_s,
            _FORGOTTEN_AT_ONCE,
        )
