"""Tenants and their API keys. Only a key's hash is stored."""

import hashlib
import secrets
from datetime import datetime

from msgspec import Struct, json

from sandlot_shared.errors import Code, Refusal
from sandlot_shared.ids import Kind, new_id, region_of
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.store import sandboxes
from sandlot_shared.store.database import Store
from sandlot_shared.subscriptions import Filter

FIRST_TENANT = "default"

# Some E2B clients accept no other shape than this prefix and 40 hex digits.
_KEY_PREFIX = "e2b_"
_KEY_BYTES = 20
_OF_KEY = """
    SELECT tenant_id, (quota->'requests_per_s')::float8
    FROM api_keys JOIN tenants ON tenants.id = tenant_id WHERE hash = $1 AND revoked_at IS NULL
"""
_WITH_SANDBOX = f"""
    SELECT admitted.*, document, (SELECT status->>'address' FROM workers WHERE id = reserved_on)
    FROM ({_OF_KEY}) AS admitted
    LEFT JOIN sandboxes ON sandboxes.id = $2 AND sandboxes.tenant_id = admitted.tenant_id
"""


class Admission(Struct, frozen=True):
    tenant_id: str
    requests_per_s: float | None
    sandbox: Sandbox | None = None
    worker_address: str | None = None


class Tenant(Struct):
    id: str
    name: str
    created_at: datetime


class IssuedKey(Struct):
    id: str
    key: str


class KeyInfo(Struct):
    id: str
    tenant: str
    created_at: datetime
    revoked_at: datetime | None


async def ensure_tenant(store: Store, name: str) -> str:
    await store.pool.execute(
        "INSERT INTO tenants (id, name) VALUES ($1, $2) ON CONFLICT DO NOTHING",
        new_id(Kind.TENANT, store.region),
        name,
    )
    return await find_tenant(store, name)


async def find_tenant(store: Store, name: str) -> str:
    tenant_id = await store.pool.fetchval("SELECT id FROM tenants WHERE name = $1", name)
    if tenant_id is None:
        raise Refusal(Code.NOT_FOUND, f"there is no tenant {name}")
    return str(tenant_id)


async def list_tenants(store: Store) -> list[Tenant]:
    rows = await store.pool.fetch("SELECT id, name, created_at FROM tenants ORDER BY name")
    return [Tenant(*row) for row in rows]


async def issue_key(store: Store, tenant_id: str) -> IssuedKey:
    _require_home(store, tenant_id)
    issued = IssuedKey(new_id(Kind.KEY, store.region), _KEY_PREFIX + secrets.token_hex(_KEY_BYTES))
    await store.pool.execute(
        "INSERT INTO api_keys (id, tenant_id, hash) VALUES ($1, $2, $3)",
        issued.id,
        tenant_id,
        _hash(issued.key),
    )
    return issued


async def list_keys(store: Store) -> list[KeyInfo]:
    rows = await store.pool.fetch(
        """
        SELECT api_keys.id, tenants.name, api_keys.created_at, revoked_at
        FROM api_keys JOIN tenants ON tenants.id = tenant_id ORDER BY api_keys.created_at
        """
    )
    return [KeyInfo(*row) for row in rows]


async def revoke_key(store: Store, key_id: str) -> None:
    _require_home(store, key_id)
    found = await store.pool.fetchval(
        "UPDATE api_keys SET revoked_at = coalesce(revoked_at, now()) WHERE id = $1 RETURNING 1",
        key_id,
    )
    if not found:
        raise Refusal(Code.NOT_FOUND, f"there is no key {key_id}")


async def authenticate(store: Store, key: str) -> str | None:
    """The id of the key's tenant."""
    admission = await identify(store, key)
    return admission.tenant_id if admission else None


async def identify(store: Store, key: str, sandbox_id: str | None = None) -> Admission | None:
    """With the tenant's sandbox of this id, which spares a call on it two more round trips."""
    # Two statements: for a null id, PostgreSQL might plan the larger one anew each time.
    if sandbox_id is None:
        row = await store.pool.fetchrow(_OF_KEY, _hash(key))
        return Admission(row[0], row[1]) if row else None
    row = await store.pool.fetchrow(_WITH_SANDBOX, _hash(key), sandbox_id)
    return Admission(row[0], row[1], row[2] and sandboxes.decode(row[2]), row[3]) if row else None


async def set_stream(store: Store, tenant_id: str, wanted: Filter | None) -> str:
    """Returns the token in its subjects."""
    query = """
        UPDATE tenants SET stream = coalesce($2, 'null'::jsonb) WHERE id = $1 RETURNING stream_token
    """
    return str(await store.pool.fetchval(query, tenant_id, wanted))


async def streams(store: Store) -> dict[str, tuple[str, Filter | None]]:
    """The token and the filter of each tenant that has a stream; none if that is to be deleted."""
    rows = await store.pool.fetch(
        "SELECT id, stream_token, stream FROM tenants WHERE stream IS NOT NULL"
    )
    return {row[0]: (row[1], json.decode(row[2], type=Filter | None)) for row in rows}


async def forget_stream(store: Store, tenant_id: str) -> None:
    query = "UPDATE tenants SET stream = NULL WHERE id = $1 AND stream = 'null'"
    await store.pool.execute(query, tenant_id)


def _require_home(store: Store, some_id: str) -> None:
    if (home := region_of(some_id, Kind.TENANT, Kind.KEY)) not in (None, store.region):
        raise Refusal(Code.INVALID_REQUEST, f"its keys are managed in its home region, {home}")


def _hash(key: str) -> bytes:
    # A key is 160 random bits, so a slow hash would add nothing.
    return hashlib.sha256(key.encode()).digest()
