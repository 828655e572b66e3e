"""Which keys were given which sandbox's E2B tokens."""

from collections.abc import Sequence

from sandlot_shared.store.database import Store


async def add(store: Store, sandbox_ids: Sequence[str], key_id: str) -> None:
    await store.pool.execute(
        """
        INSERT INTO token_holders (sandbox_id, key_id) SELECT unnest($1::text[]), $2
        ON CONFLICT DO NOTHING
        """,
        *(sandbox_ids, key_id),
    )


async def possible_signers(store: Store, through: str | None = None) -> list[tuple[str, str]]:
    """Pairs of a sandbox that runs or that a call would wake, and an active key.

    They are of all tenants, or of those that may use the region `through`.
    """
    rows = await store.pool.fetch(
        """
        SELECT sandbox_id, key_id FROM token_holders JOIN sandboxes ON sandboxes.id = sandbox_id
        WHERE key_id IN (SELECT id FROM active_keys) AND (
            state = 'running'
            OR state = 'suspended' AND document->'spec'->'timers'->'auto_wake' = 'true'
        ) AND NOT EXISTS (SELECT FROM tenants WHERE id = tenant_id AND $1 <> ALL(regions))
        ORDER BY state, created_at DESC
        """,
        through,
    )
    return [(row[0], row[1]) for row in rows]


async def prune(store: Store) -> None:
    await store.pool.execute(
        """
        DELETE FROM token_holders
        WHERE key_id NOT IN (SELECT id FROM active_keys)
            OR EXISTS (SELECT FROM sandboxes WHERE id = sandbox_id AND state = 'deleted')
        """
    )
