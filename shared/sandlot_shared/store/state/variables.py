"""The values of environment variables: encrypted, outside the log, and erased on delete.

Their holder is a sandbox, a replica, a build's VM, or a fork until it has made its children. A copy
from another region keeps the key of its source here in the same way, until it ends.
"""

from collections.abc import Set

from sandlot_shared.runtime import keys
from sandlot_shared.store.database import Store
from sandlot_shared.store.grouping import lookup
from sandlot_shared.store.statements import ANY_ROW, Statement, for_rows


def save(key: bytes, holder: str, env: dict[str, str]) -> list[Statement]:
    """To go alongside the append that gives the holder its variables."""
    if not env:
        return []
    insert = """
        INSERT INTO sandbox_env
        SELECT item->>0, decode(item->>1, 'base64') FROM jsonb_array_elements($1) AS item
        ON CONFLICT DO NOTHING
    """
    return [for_rows(insert, [(holder, keys.seal_env(key, holder, env))])]


async def load_env(store: Store, key: bytes, holder: str) -> dict[str, str]:
    row = await lookup(store, "SELECT sealed FROM sandbox_env WHERE sandbox_id = $1", holder)
    return keys.open_env(key, holder, row[0]) if row else {}


async def discard(store: Store, holder: str) -> None:
    await store.pool.execute("DELETE FROM sandbox_env WHERE sandbox_id = $1", holder)


def erase(holders: Set[str]) -> list[Statement]:
    delete = f"DELETE FROM sandbox_env WHERE sandbox_id = {ANY_ROW}"
    return [for_rows(delete, sorted(holders))] if holders else []
