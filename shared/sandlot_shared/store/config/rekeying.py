"""Ties a database to its encryption key, and changes that key."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import NamedTuple

from nacl.exceptions import CryptoError

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import SettingsError
from sandlot_shared.store.config import data_keys, secrets, sync_log, webhooks
from sandlot_shared.store.database import Store
from sandlot_shared.store.pool import Connection
from sandlot_shared.store.state.record import trimming

# Each table that has a `sealed` column, with its primary key and the function that gives a value's
# sealing context.
SEALED: dict[str, tuple[tuple[str, ...], Callable[..., str]]] = {
    "data_keys": (("tenant_id",), data_keys.sealing_context),
    "sandbox_env": (("sandbox_id",), str),
    "secrets": (("tenant_id", "name"), secrets.sealing_context),
    "webhooks": (("tenant_id", "name"), webhooks.sealing_context),
}
_LOCK = f"LOCK TABLE {', '.join(SEALED)} IN EXCLUSIVE MODE"
_RECORD = "UPDATE cell SET key_check = $1"


class _Value(NamedTuple):
    table: str
    where: str
    """The WHERE clause that finds the row, with `key` as its first parameters."""
    key: list[str]
    context: str
    sealed: bytes

    def open(self, *candidates: bytes) -> dict[str, str] | None:
        for key in candidates:
            with suppress(CryptoError):
                return keys.open_env(key, self.context, self.sealed)
        return None


async def require_key(store: Store, key: bytes, source: str) -> None:
    """Refuses any key but the database's. A database that has no key yet adopts this one."""
    await check_key(store, key, source)
    await store.pool.execute(f"{_RECORD} WHERE key_check IS NULL", check_value(key))
    # Check again, because another service may have recorded a different key first.
    await check_key(store, key, source)


async def check_key(store: Store, key: bytes, source: str) -> None:
    """Refuses a wrong key, and changes nothing.

    `source` tells the operator where the key came from.
    """
    async with store.pool.acquire() as connection:
        if not await _key_matches(connection, key):
            raise SettingsError(
                f"{source} is not the encryption key of this database. Put the right key there. "
                "If that is lost for good, see `sandlot admin discard-secrets --help`, "
                "or on one machine use `sandlot up --discard-secrets`"
            )


async def reseal(store: Store, old: bytes, new: bytes) -> int:
    """Encrypts every value under the new key, in one transaction, and returns their number.

    Values that are already under the new key are accepted, so it is safe to run again.
    """
    count = 0
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute(_LOCK)
        vms = "SELECT sum(slots_used) FROM capacity WHERE starts_with(holder, 'worker ')"
        if live := await connection.fetchval(vms):
            raise RequestError(
                Code.WRONG_STATE, f"{live} sandboxes are on workers; drain those first"
            )
        if not (await _key_matches(connection, old) or await _key_matches(connection, new)):
            message = "neither key is the one of this database, so nothing was changed"
            raise RequestError(Code.INVALID_REQUEST, message)
        async for value in _sealed_values(connection):
            if (clear := value.open(old, new)) is None:
                message = f"neither key opens {value.context}, so nothing was changed"
                raise RequestError(Code.INVALID_REQUEST, message)
            update = f"UPDATE {value.table} SET sealed = ${len(value.key) + 1} WHERE {value.where}"
            await connection.execute(update, *value.key, keys.seal_env(new, value.context, clear))
            count += 1
        await connection.execute(_RECORD, check_value(new))
    return count


async def discard_secrets(store: Store, key: bytes) -> list[str]:
    """Makes `key` the database's key, and erases the values that it cannot decrypt.

    Returns the sealing contexts of those values.
    """
    erased = []
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute(_LOCK)
        async for value in _sealed_values(connection):
            if value.open(key) is None:
                delete = f"DELETE FROM {value.table} WHERE {value.where}"
                await connection.execute(delete, *value.key)
                erased.append(value.context)
        await trimming.drop_unreadable(connection)
        await sync_log.ask_again_for_lost(connection)
        await connection.execute(_RECORD, check_value(key))
    return erased


async def _key_matches(connection: Connection, key: bytes) -> bool:
    if recorded := await connection.fetchval("SELECT key_check FROM cell"):
        return bool(recorded == check_value(key))
    # A database from an older release has no key check, so its sealed values are the only evidence.
    # One match is enough: that release went on under a new key when it lost one, so no single key
    # may decrypt them all.
    is_empty = True
    async for value in _sealed_values(connection):
        if value.open(key) is not None:
            return True
        is_empty = False
    return is_empty


async def _sealed_values(connection: Connection) -> AsyncIterator[_Value]:
    for table, (columns, context_of) in SEALED.items():
        where = " AND ".join(f"{name} = ${n}" for n, name in enumerate(columns, 1))
        query = f"SELECT sealed, {', '.join(columns)} FROM {table}"
        for sealed, *key in await connection.fetch(query):
            yield _Value(table, where, key, context_of(*key), sealed)


def check_value(key: bytes) -> bytes:
    return keys.derive(key, "key-check")
