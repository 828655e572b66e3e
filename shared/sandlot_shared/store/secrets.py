"""Tenants' secrets: encrypted, outside the log, and never read back by a caller."""

from collections.abc import Iterable

import asyncpg
import msgspec

from sandlot_shared import keys, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.store.database import Store

MAX_SECRETS = 1000

_SHOWN = "name, version, created_at, updated_at, metadata"


async def put(
    store: Store,
    key: bytes,
    tenant_id: str,
    name: str,
    value: str,
    metadata: dict[str, str] | None = None,
    *,
    only_if_new: bool = False,
) -> wire.SecretInfo:
    rows = await store.pool.fetch(
        f"""
        INSERT INTO secrets (tenant_id, name, sealed, metadata)
        SELECT $1, $2, $3, coalesce($5, '{{}}'::jsonb) WHERE $4 > (
            SELECT count(*) FROM secrets WHERE tenant_id = $1 AND name <> $2 AND NOT transient
        )
        ON CONFLICT (tenant_id, name) DO UPDATE
        SET sealed = excluded.sealed, version = secrets.version + 1, updated_at = now(),
            metadata = coalesce($5, secrets.metadata)
        WHERE NOT $6
        RETURNING {_SHOWN}
        """,
        *(tenant_id, name, _sealed(key, tenant_id, name, value)),
        *(MAX_SECRETS, metadata, only_if_new),
    )
    if rows:
        return _info(rows[0])
    if await existing(store, tenant_id, [name]):
        raise Refusal(Code.NAME_TAKEN, f"there is a secret {name} already")
    raise Refusal(Code.TOO_MANY, f"a tenant has at most {MAX_SECRETS} secrets")


async def put_transient(store: Store, key: bytes, tenant_id: str, value: str) -> str:
    """Keeps a value out of the log for as long as a sandbox names it, and returns that name."""
    name = "transient." + keys.derive(key, f"transient:{tenant_id}:{value}").hex()[:32]
    await store.pool.execute(
        """
        INSERT INTO secrets (tenant_id, name, sealed, transient) VALUES ($1, $2, $3, true)
        ON CONFLICT (tenant_id, name) DO UPDATE SET updated_at = now()
        """,
        *(tenant_id, name, _sealed(key, tenant_id, name, value)),
    )
    return name


async def forget_unnamed(store: Store) -> None:
    await store.pool.execute(
        """
        DELETE FROM secrets WHERE transient AND updated_at < now() - interval '10 minutes'
        AND name NOT IN (
            SELECT found #>> '{}'
            FROM sandboxes,
                unnest(ARRAY['$.**.secret', '$.**.registry_secret']::jsonpath[]) AS path,
                jsonb_path_query(document, path) AS found
            WHERE state <> 'deleted' AND jsonb_typeof(found) = 'string'
        )
        """
    )


async def describe(store: Store, tenant_id: str) -> list[wire.SecretInfo]:
    query = f"SELECT {_SHOWN} FROM secrets WHERE tenant_id = $1 AND NOT transient ORDER BY name"
    return [_info(row) for row in await store.pool.fetch(query, tenant_id)]


async def existing(store: Store, tenant_id: str, names: Iterable[str]) -> set[str]:
    query = "SELECT name FROM secrets WHERE tenant_id = $1 AND name = ANY($2)"
    return {row[0] for row in await store.pool.fetch(query, tenant_id, list(names))}


async def values(store: Store, key: bytes, tenant_id: str, names: Iterable[str]) -> dict[str, str]:
    """Of those that exist."""
    query = "SELECT name, sealed FROM secrets WHERE tenant_id = $1 AND name = ANY($2)"
    return {
        name: keys.open_env(key, holder(tenant_id, name), sealed)[name]
        for name, sealed in await store.pool.fetch(query, tenant_id, list(names))
    }


async def erase(store: Store, tenant_id: str, name: str) -> None:
    query = "DELETE FROM secrets WHERE tenant_id = $1 AND name = $2 RETURNING name"
    if await store.pool.fetchval(query, tenant_id, name) is None:
        raise Refusal(Code.NOT_FOUND, f"there is no secret {name}")


def holder(tenant_id: str, name: str) -> str:
    return f"secret:{tenant_id}:{name}"


def _sealed(key: bytes, tenant_id: str, name: str, value: str) -> bytes:
    return keys.seal_env(key, holder(tenant_id, name), {name: value})


def _info(row: asyncpg.Record) -> wire.SecretInfo:
    return wire.SecretInfo(**dict(row) | {"metadata": msgspec.json.decode(row["metadata"])})
