"""Drops old entries, and counts them for their sandboxes. A running command's entry stays."""

from sandlot_shared.store.database import Store
from sandlot_shared.store.pool import Connection

# One sandbox may take this share of its tenant's limit, so that it cannot push out all the others.
SANDBOX_SHARE = 1 / 8
_AT_ONCE = 2000


async def drop_expired(store: Store, age_s: float) -> None:
    await _drop(store, "changed_at < now() - make_interval(secs => $1)", age_s)


async def drop_excess(store: Store, tenant_id: str, limit_bytes: int) -> None:
    """Drops the oldest entries of each sandbox that is over its share, and then the tenant's."""
    for group, most_bytes in (
        ("sandbox_id", limit_bytes * SANDBOX_SHARE),
        ("tenant_id", limit_bytes),
    ):
        excess = f"""(sandbox_id, id) IN (
            SELECT sandbox_id, id FROM (
                SELECT sandbox_id, id, sum(size_bytes) OVER (
                    PARTITION BY {group} ORDER BY changed_at DESC, created_at DESC, id
                ) AS with_newer
                FROM command_records WHERE tenant_id = $1
            ) AS sized WHERE with_newer > $2
        )"""
        await _drop(store, excess, tenant_id, int(most_bytes))


async def drop_unreadable(connection: Connection) -> None:
    """Drops the entries of the tenants whose data keys have been discarded."""
    await connection.execute(_dropping("tenant_id NOT IN (SELECT tenant_id FROM data_keys)"))


async def _drop(store: Store, condition: str, *values: object) -> None:
    oldest = f"""(sandbox_id, id) IN (
        SELECT sandbox_id, id FROM command_records WHERE {condition} AND NOT (
            is_open AND EXISTS (
                SELECT FROM sandboxes
                WHERE sandboxes.id = sandbox_id AND state NOT IN ('failed', 'deleted')
            )
        )
        LIMIT {_AT_ONCE} FOR UPDATE SKIP LOCKED
    )"""
    while await store.pool.fetchval(_dropping(oldest), *values) == _AT_ONCE:
        pass


def _dropping(condition: str) -> str:
    return f"""
        WITH gone AS (DELETE FROM command_records WHERE {condition} RETURNING sandbox_id),
        counted AS (
            INSERT INTO dropped_commands SELECT sandbox_id, count(*) FROM gone GROUP BY 1 ORDER BY 1
            ON CONFLICT (sandbox_id) DO UPDATE SET count = dropped_commands.count + excluded.count
        )
        SELECT count(*) FROM gone
    """
