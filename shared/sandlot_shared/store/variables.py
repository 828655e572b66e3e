"""The values of environment variables: encrypted, outside the log, and erased on delete.

Their holder is a sandbox, or a fork until it has made its children.
"""

from sandlot_shared import keys
from sandlot_shared.store.database import Store
from sandlot_shared.store.pool import Connection


async def save_env(connection: Connection, key: bytes, holder: str, env: dict[str, str]) -> None:
    sealed = keys.seal_env(key, holder, env)
    await connection.execute(
        "INSERT INTO sandbox_env VALUES ($1, $2) ON CONFLICT DO NOTHING", holder, sealed
    )


async def load_env(store: Store, key: bytes, holder: str) -> dict[str, str]:
    sealed = await store.pool.fetchval(
        "SELECT sealed FROM sandbox_env WHERE sandbox_id = $1", holder
    )
    return keys.open_env(key, holder, sealed) if sealed else {}


async def erase_env(connection: Connection, holder: str) -> None:
    await connection.execute("DELETE FROM sandbox_env WHERE sandbox_id = $1", holder)
