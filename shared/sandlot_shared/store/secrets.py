"""Tenants' secrets: encrypted, outside the log, and never read back by a caller."""

from collections.abc import Iterable

from sandlot_shared import keys, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.store.database import Store

MAX_SECRETS = 1000

_SHOWN = "name, version, created_at, updated_at"


async def put(store: Store, key: bytes, tenant_id: str, name: str, value: str) -> wire.SecretInfo:
    row = await store.pool.fetchrow(
        f"""
        INSERT INTO secrets (tenant_id, name, sealed)
        SELECT $1, $2, $3
        WHERE (SELECT count(*) FROM secrets WHERE tenant_id = $1 AND name <> $2) < $4
        ON CONFLICT (tenant_id, name) DO UPDATE
        SET sealed = excluded.sealed, version = secrets.version + 1, updated_at = now()
        RETURNING {_SHOWN}
        """,
        tenant_id,
        name,
        keys.seal_env(key, _holder(tenant_id, name), {name: value}),
        MAX_SECRETS,
    )
    if row is None:
        raise Refusal(Code.TOO_MANY, f"a tenant has at most {MAX_SECRETS} secrets")
    return wire.SecretInfo(**row)


async def describe(store: Store, tenant_id: str) -> list[wire.SecretInfo]:
    query = f"SELECT {_SHOWN} FROM secrets WHERE tenant_id = $1 ORDER BY name"
    return [wire.SecretInfo(**row) for row in await store.pool.fetch(query, tenant_id)]


async def values(store: Store, key: bytes, tenant_id: str, names: Iterable[str]) -> dict[str, str]:
    """Of those that exist."""
    query = "SELECT name, sealed FROM secrets WHERE tenant_id = $1 AND name = ANY($2)"
    return {
        name: keys.open_env(key, _holder(tenant_id, name), sealed)[name]
        for name, sealed in await store.pool.fetch(query, tenant_id, list(names))
    }


async def erase(store: Store, tenant_id: str, name: str) -> None:
    query = "DELETE FROM secrets WHERE tenant_id = $1 AND name = $2 RETURNING name"
    if await store.pool.fetchval(query, tenant_id, name) is None:
        raise Refusal(Code.NOT_FOUND, f"there is no secret {name}")


def _holder(tenant_id: str, name: str) -> str:
    return f"secret:{tenant_id}:{name}"
