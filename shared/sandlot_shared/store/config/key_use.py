"""When keys were last used, and which keys and links still work."""

from collections.abc import Collection, Mapping
from datetime import datetime

from sandlot_shared.store.config import sync_log
from sandlot_shared.store.database import Store

_RECORD = f"""
    WITH used AS (
        UPDATE api_keys SET last_used_at = $2 WHERE id = $1 AND (last_used_at >= $2) IS NOT TRUE
        RETURNING tenant_id, 'key_use' AS kind, id
    )
    {sync_log.CHANGED.format(names="TABLE used")}
"""


async def record(store: Store, uses: Mapping[str, datetime]) -> None:
    """A last use never moves back, so several apis may report in any order."""
    # In one order, or two apis could deadlock.
    await store.pool.executemany(_RECORD, sorted(uses.items()))


async def active_among(store: Store, ids: Collection[str]) -> set[str]:
    """Of these ids of keys and links, those that still work."""
    rows = await store.pool.fetch(
        """
        SELECT id FROM active_keys WHERE id = ANY($1)
        UNION ALL SELECT id FROM active_links WHERE id = ANY($1)
        """,
        list(ids),
    )
    return {row[0] for row in rows}
