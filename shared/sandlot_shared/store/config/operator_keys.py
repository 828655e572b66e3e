"""Operators' keys, which open the admin API of one region. Only a key's hash is stored."""

import hashlib
import secrets

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.id_kinds import derived_id
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.ids import Kind, is_id, new_id
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit
from sandlot_shared.store.statements import Statement

MAX_ACTIVE_KEYS = 100

_INFO = "id, label, created_at, created_by, last_used_at, revoked_at"


async def register_first(store: Store, encryption_key: bytes) -> None:
    """Stores the key that derives from the region's, and revokes that of an earlier region key.

    A revoked key keeps its row, so this never brings one back.
    """
    digest, label = _hash(keys.first_operator_key(encryption_key, store.region)), "first"
    key_id = derived_id(Kind.OPERATOR_KEY, store.region, digest.hex())
    insert = """
        INSERT INTO operator_keys (id, hash, label, is_derived) VALUES ($1, $2, $3, true)
        ON CONFLICT DO NOTHING RETURNING id
    """
    change, created = Statement(insert, (key_id, digest, label)), events.KeyCreated(key_id, label)
    await audit.commit(store, change, audit.OPERATOR, created, None)
    former = "SELECT id FROM operator_keys WHERE is_derived AND id <> $1 AND revoked_at IS NULL"
    for row in await store.pool.fetch(former, key_id):
        await revoke(store, row["id"], None)


async def issue(store: Store, label: str, actor: str | None) -> wire.NewOperatorKey:
    """Without an actor no limit applies, so that the database's owner can always get back in."""
    key_id = new_id(Kind.OPERATOR_KEY, store.region)
    key = keys.OPERATOR_KEY_PREFIX + secrets.token_hex(keys.KEY_BYTES)
    change = Statement(
        f"""
        INSERT INTO operator_keys (id, hash, label, created_by) SELECT $1, $2, $3, $4
        WHERE $4::text IS NULL OR $5 > (SELECT count(*) FROM operator_keys WHERE revoked_at IS NULL)
        RETURNING {_INFO}
        """,
        (key_id, _hash(key), label, actor, MAX_ACTIVE_KEYS),
    )
    row = await audit.commit(store, change, audit.OPERATOR, events.KeyCreated(key_id, label), actor)
    if row is None:
        why = f"a region has at most {MAX_ACTIVE_KEYS} operators' keys; revoke one first"
        raise RequestError(Code.TOO_MANY, why)
    return msgspec.convert({**row, "key": key}, wire.NewOperatorKey)


async def list_keys(store: Store) -> list[wire.OperatorKeyInfo]:
    rows = await store.pool.fetch(f"SELECT {_INFO} FROM operator_keys")
    return [msgspec.convert(dict(row), wire.OperatorKeyInfo) for row in rows]


async def revoke(store: Store, key_id: str, actor: str | None) -> None:
    """Safe to repeat."""
    if not await store.pool.fetchval("SELECT true FROM operator_keys WHERE id = $1", key_id):
        # Do not echo text that is not an id, because it may be the key itself.
        shown = key_id if is_id(key_id, Kind.OPERATOR_KEY) else "of this id; give the id"
        raise RequestError(Code.NOT_FOUND, f"there is no operator's key {shown}")
    update = """
        UPDATE operator_keys SET revoked_at = now() WHERE id = $1 AND revoked_at IS NULL
        RETURNING id
    """
    change = Statement(update, (key_id,))
    await audit.commit(store, change, audit.OPERATOR, events.KeyRevoked(key_id), actor)


async def revoke_issued(store: Store) -> int:
    """Revokes all but the key that derives from the region's, and returns their number."""
    query = "SELECT id FROM operator_keys WHERE NOT is_derived AND revoked_at IS NULL"
    rows = await store.pool.fetch(query)
    for row in rows:
        await revoke(store, row["id"], None)
    return len(rows)


async def identify(store: Store, key: str) -> str | None:
    """Returns the key's id and records its use, or returns None if it is unknown or revoked."""
    key_id: str | None = await store.pool.fetchval(
        """
        WITH used AS (
            UPDATE operator_keys SET last_used_at = now() WHERE hash = $1 AND revoked_at IS NULL
                AND (last_used_at > now() - interval '1 minute') IS NOT TRUE
        )
        SELECT id FROM operator_keys WHERE hash = $1 AND revoked_at IS NULL
        """,
        _hash(key),
    )
    return key_id


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
