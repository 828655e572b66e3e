"""When keys were last used, and which keys and links still work."""

from collections.abc import Collection, Mapping
from datetime import datetime

from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.store.database import Store


async def record(store: Store, uses: Mapping[str, datetime]) -> None:
    """A last use never moves back, so several apis and regions may report in any order."""
    await store.pool.executemany(
        "UPDATE api_keys SET last_used_at = $2 WHERE id = $1 AND (last_used_at >= $2) IS NOT TRUE",
        # In one order, or two apis could deadlock.
        sorted(uses.items()),
    )


async def of_region(store: Store, home: str) -> dict[str, datetime]:
    """The last uses, in this region, of the keys of the region `home`."""
    query = "SELECT id, last_used_at FROM api_keys WHERE last_used_at IS NOT NULL ORDER BY id"
    rows = await store.pool.fetch(query)
    return {row[0]: row[1] for row in rows if region_of(row[0], Kind.KEY) == home}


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
