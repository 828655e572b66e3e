"""Encrypts all sealed values under a new key."""

from collections.abc import Callable
from contextlib import suppress

from nacl.exceptions import CryptoError

from sandlot_shared import keys
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.store import secrets, webhooks
from sandlot_shared.store.database import Store

# Each table that has `sealed`, with its key's columns and what a value is bound to.
SEALED: dict[str, tuple[tuple[str, ...], Callable[..., str]]] = {
    "sandbox_env": (("sandbox_id",), str),
    "secrets": (("tenant_id", "name"), secrets.holder),
    "webhooks": (("tenant_id", "name"), webhooks.holder),
}


async def reseal(store: Store, old: bytes, new: bytes) -> int:
    """All or nothing. A value that is under the new key already stays, so it can be run again."""
    count = 0
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute(f"LOCK TABLE {', '.join(SEALED)} IN EXCLUSIVE MODE")
        if live := await connection.fetchval("SELECT count(reserved_on) FROM sandboxes"):
            raise Refusal(Code.WRONG_STATE, f"{live} sandboxes are on workers; drain those first")
        for table, (columns, holder_of) in SEALED.items():
            names, places = ", ".join(columns), ", ".join(f"${n + 2}" for n in range(len(columns)))
            for sealed, *key in await connection.fetch(f"SELECT sealed, {names} FROM {table}"):
                holder = holder_of(*key)
                resealed = keys.seal_env(new, holder, _opened(sealed, holder, old, new))
                update = f"UPDATE {table} SET sealed = $1 WHERE ({names}) = ({places})"
                await connection.execute(update, resealed, *key)
                count += 1
    return count


def _opened(sealed: bytes, holder: str, *candidates: bytes) -> dict[str, str]:
    for key in candidates:
        with suppress(CryptoError):
            return keys.open_env(key, holder, sealed)
    raise Refusal(Code.INVALID_REQUEST, f"neither key opens {holder}, so nothing was changed")
