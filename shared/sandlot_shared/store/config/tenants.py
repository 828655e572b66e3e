"""Tenants and their API keys. Only a key's hash is stored."""

import hashlib
import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import get_args

import msgspec
from msgspec import Struct, json

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Filter
from sandlot_shared.runtime.ids import Kind, is_id, new_id
from sandlot_shared.store.config import confinement, key_revocations, sync_log, webhooks
from sandlot_shared.store.database import Store
from sandlot_shared.store.grouping import lookup
from sandlot_shared.store.log import audit
from sandlot_shared.store.pool import Connection
from sandlot_shared.store.statements import Statement

FIRST_TENANT = "default"
SCOPES: tuple[wire.KeyScope, ...] = get_args(wire.KeyScope)
MAX_ACTIVE_KEYS = 200
# A revoked key is kept, and sent to the other regions, so the rate of new ones has a limit too.
MAX_NEW_KEYS_A_DAY = 1000

# Some E2B clients accept no other shape than this prefix and 40 hex digits.
_KEY_PREFIX = "e2b_"
_KEY_BYTES = 20
_ADMISSION = """
    SELECT tenant_id, (quota->'requests_per_s')::float8, active_keys.id, scopes,
        coalesce(last_used_at > now() - interval '1 minute', false), regions
    FROM active_keys JOIN tenants ON tenants.id = tenant_id
"""
_TENANTS = """
    SELECT id, name, created_at FROM tenants WHERE id NOT IN (SELECT tenant_id FROM erasures)
"""
_INFO = """
    api_keys.id, label, scopes, api_keys.created_at, created_by, expires_at, last_used_at,
    revoked_at, CASE WHEN revoked_at IS NOT NULL THEN 'revoked'
        WHEN expires_at <= now() THEN 'expired' ELSE 'active' END AS state
"""


class Admission(Struct, frozen=True):
    """What authenticating a key found."""

    tenant_id: str
    requests_per_s: float | None
    key_id: str
    scopes: list[str]
    was_used_lately: bool
    """If so, this use need not be recorded."""
    confined_to: list[str] | None = None
    """The only regions that the tenant may use."""

    def allows(self, needed: wire.KeyScope) -> bool:
        return any(each in self.scopes for each in SCOPES[SCOPES.index(needed) :])


class TenantsKey(wire.KeyInfo, kw_only=True):
    tenant: str
    """The tenant's name."""


async def ensure_tenant(store: Store, name: str, actor: str | None = None) -> str:
    insert = "INSERT INTO tenants (id, name) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING id"
    created = events.TenantCreated(new_id(Kind.TENANT, store.region), name)
    change = Statement(insert, (created.tenant_id, name))
    await audit.commit(store, change, audit.OPERATOR, created, actor)
    return await find_tenant(store, name)


async def find_tenant(store: Store, name: str) -> str:
    return (await describe_tenant(store, name)).id


async def describe_tenant(store: Store, name: str) -> wire.TenantInfo:
    row = await store.pool.fetchrow(f"{_TENANTS} AND name = $1", name)
    if row is None:
        raise RequestError(Code.NOT_FOUND, f"there is no tenant {name}")
    return wire.TenantInfo(*row)


async def list_tenants(store: Store) -> list[wire.TenantInfo]:
    rows = await store.pool.fetch(f"{_TENANTS} ORDER BY name")
    return [wire.TenantInfo(*row) for row in rows]


async def issue_key(
    store: Store,
    tenant_id: str,
    *,
    label: str = "",
    scopes: Sequence[wire.KeyScope] = ("manage",),
    expires_in_s: float | None = None,
    actor: str | None = None,
    created_by: str | None = None,
    key_id: str | None = None,
) -> wire.NewKey:
    """`created_by` is the tenant's own key that asks, which the new one cannot outlive.

    Without it no limit applies, so that an operator can always let a tenant back in.
    """
    await confinement.require(store, tenant_id, store.region)
    key_id = key_id or new_id(Kind.KEY, store.region)
    key = _KEY_PREFIX + secrets.token_hex(_KEY_BYTES)
    async with store.pool.acquire() as connection, connection.transaction():
        now = await _lock_keys(connection, tenant_id)
        expires_at = None if expires_in_s is None else now + timedelta(seconds=expires_in_s)
        if created_by:
            await _check_room(connection, tenant_id)
            expires_at = await _expiry_within(connection, created_by, expires_at)
        row = await connection.fetchrow(
            f"""
            INSERT INTO api_keys (id, tenant_id, hash, label, scopes, created_by, expires_at)
            VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (id) DO NOTHING RETURNING {_INFO}
            """,
            *(key_id, tenant_id, _hash(key), label, [each for each in SCOPES if each in scopes]),
            *(created_by, expires_at),
        )
        if row is None:
            why = f"this request has made the key {key_id} before, and it cannot be shown again"
            raise RequestError(Code.WRONG_STATE, f"{why}; revoke it, and make another")
        created = events.KeyCreated(key_id, label, tuple(row["scopes"]), expires_at)
        entry = sync_log.changed(tenant_id, "key", [key_id])
        for text, values in entry, audit.record(tenant_id, created, actor):
            await connection.execute(text, *values)
    return msgspec.convert({**row, "key": key}, wire.NewKey)


async def list_keys(store: Store) -> list[TenantsKey]:
    """Every tenant's keys, oldest first."""
    rows = await store.pool.fetch(
        f"""
        SELECT {_INFO}, tenants.name AS tenant
        FROM api_keys JOIN tenants ON tenants.id = tenant_id ORDER BY api_keys.created_at
        """
    )
    return [msgspec.convert(dict(row), TenantsKey) for row in rows]


async def keys_of(
    store: Store,
    tenant_id: str,
    *,
    limit: int,
    before: tuple[datetime, str] | None = None,
    include_inactive: bool = False,
) -> list[wire.KeyInfo]:
    """Newest first."""
    rows = await store.pool.fetch(
        f"""
        SELECT * FROM (SELECT {_INFO} FROM api_keys WHERE tenant_id = $1) AS keys
        WHERE ($2 OR state = 'active') AND ((created_at, id) >= ($3, $4)) IS NOT TRUE
        ORDER BY created_at DESC, id DESC LIMIT $5
        """,
        *(tenant_id, include_inactive, *(before or (None, None)), limit),
    )
    return [msgspec.convert(dict(row), wire.KeyInfo) for row in rows]


async def identity_of(store: Store, key_id: str) -> wire.Identity:
    query = """
        SELECT name AS tenant, api_keys.id AS key_id, label, scopes
        FROM api_keys JOIN tenants ON tenants.id = tenant_id WHERE api_keys.id = $1
    """
    if (row := await store.pool.fetchrow(query, key_id)) is None:
        raise key_refused()
    return wire.Identity(region=store.region, **row)


async def revoke_key(
    store: Store,
    key_id: str,
    *,
    tenant_id: str | None = None,
    cascade: bool = False,
    actor: str | None = None,
    may_be_unknown: bool = False,
) -> str:
    """Safe to repeat, and returns the key's tenant. With `tenant_id`, another's is not found.

    With `cascade`, it also revokes the keys that this one made, and those that they made.
    `may_be_unknown` is for a key that a silent region may have made since it was last heard.
    """
    owner = await store.pool.fetchval("SELECT tenant_id FROM api_keys WHERE id = $1", key_id)
    if owner is None and may_be_unknown:
        owner = tenant_id or audit.OPERATOR
    if owner is None or tenant_id not in (None, owner):
        # Do not echo text that is not an id, because it may be the key itself.
        shown = key_id if is_id(key_id, Kind.KEY) else "of this id; give the id, and not the key"
        raise RequestError(Code.NOT_FOUND, f"there is no key {shown}")
    await key_revocations.revoke(store, owner, key_id, cascade=cascade, actor=actor)
    await webhooks.disable_orphans(store)
    return str(owner)


async def authenticate(store: Store, key: str) -> str | None:
    """Returns the id of the key's tenant, or None if the key is unknown, revoked or expired."""
    admission = await identify(store, key)
    return admission.tenant_id if admission else None


async def identify(store: Store, key: str) -> Admission | None:
    row = await lookup(store, f"{_ADMISSION} WHERE hash = decode($1, 'hex')", _hash(key).hex())
    return Admission(*row) if row else None


async def identify_by_id(store: Store, key_id: str) -> Admission | None:
    """For a link or a token, which acts for the key that made it."""
    row = await store.pool.fetchrow(f"{_ADMISSION} WHERE active_keys.id = $1", key_id)
    return Admission(*row) if row else None


def key_refused() -> RequestError:
    return RequestError(Code.UNAUTHORIZED, "this API key is unknown or revoked, or has expired")


async def set_stream(store: Store, tenant_id: str, wanted: Filter | None) -> str:
    """Sets the filter of the tenant's NATS stream, or with None marks the stream for deletion.

    Returns the token in the stream's subjects.
    """
    query = """
        UPDATE tenants SET stream = coalesce($2, 'null'::jsonb) WHERE id = $1 RETURNING stream_token
    """
    return str(await store.pool.fetchval(query, tenant_id, wanted))


class TenantStream(Struct, frozen=True):
    reader: str
    token: str
    wanted: Filter | None
    """None if the stream is to be deleted."""


async def streams(store: Store) -> dict[str, TenantStream]:
    """The stream of each tenant that has one, by the tenant's id."""
    rows = await store.pool.fetch(
        """
        SELECT id, coalesce(stream_reader, id), stream_token, stream
        FROM tenants WHERE stream IS NOT NULL
        """
    )
    return {
        row[0]: TenantStream(row[1], row[2], json.decode(row[3], type=Filter | None))
        for row in rows
    }


async def clear_stream(store: Store, tenant_id: str) -> None:
    query = "UPDATE tenants SET stream = NULL WHERE id = $1 AND stream = 'null'"
    await store.pool.execute(query, tenant_id)


async def _lock_keys(connection: Connection, tenant_id: str) -> datetime:
    """Returns the database's time.

    Under this lock the limits hold, and a key cannot make another while a cascade revokes it.
    """
    query = "SELECT now() FROM tenants WHERE id = $1 FOR NO KEY UPDATE"
    now: datetime | None = await connection.fetchval(query, tenant_id)
    if now is None:
        raise RequestError(Code.NOT_FOUND, f"there is no tenant {tenant_id}")
    return now


async def _check_room(connection: Connection, tenant_id: str) -> None:
    query = "SELECT count(*) FROM active_keys WHERE tenant_id = $1"
    if await connection.fetchval(query, tenant_id) >= MAX_ACTIVE_KEYS:
        raise RequestError(Code.TOO_MANY, f"a tenant has at most {MAX_ACTIVE_KEYS} active keys")
    query = """
        SELECT count(*) FROM api_keys WHERE tenant_id = $1 AND created_at > now() - interval '1 day'
    """
    if await connection.fetchval(query, tenant_id) >= MAX_NEW_KEYS_A_DAY:
        raise RequestError(Code.TOO_MANY, f"a tenant makes at most {MAX_NEW_KEYS_A_DAY} keys a day")


async def _expiry_within(
    connection: Connection, maker_id: str, wanted: datetime | None
) -> datetime | None:
    maker = await connection.fetchrow("SELECT expires_at FROM active_keys WHERE id = $1", maker_id)
    if maker is None:
        raise key_refused()
    latest: datetime | None = maker["expires_at"]
    if wanted and latest and wanted > latest:
        why = (
            f"this key expires at {latest:%Y-%m-%dT%H:%M:%SZ}, and cannot make one that outlives it"
        )
        raise RequestError(Code.PERMISSION_DENIED, f"expires_in_s: {why}")
    return wanted or latest


def _hash(key: str) -> bytes:
    # A key is 160 random bits, so a slow hash would add nothing.
    return hashlib.sha256(key.encode()).digest()
