"""Tenants' secrets: encrypted, outside the log, and never read back by a caller."""

from collections.abc import Iterable

import asyncpg
import msgspec

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import SecretDeleted, SecretSet
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import sync_log
from sandlot_shared.store.database import Store
from sandlot_shared.store.paging import Batch, batch_of, within_bytes
from sandlot_shared.store.statements import Statement

MAX_SECRETS = 1000
MAX_TRANSIENT_SECRETS = 100_000
MAX_TRANSIENT_CHARACTERS = 32 * 1024

_TRANSIENT = "transient."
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
    actor: str | None = None,
) -> wire.SecretInfo:
    sealed = _sealed(key, tenant_id, name, value)
    change = Statement(
        f"""
        INSERT INTO secrets (tenant_id, name, sealed, metadata)
        SELECT $1, $2, $3, coalesce($5, '{{}}'::jsonb) WHERE $4 > (
            SELECT count(*) FROM secrets WHERE tenant_id = $1 AND NOT transient
        ) OR EXISTS (SELECT FROM secrets WHERE tenant_id = $1 AND name = $2)
        ON CONFLICT (tenant_id, name) DO UPDATE
        SET sealed = excluded.sealed, version = secrets.version + 1, updated_at = now(),
            metadata = coalesce($5, secrets.metadata)
        WHERE NOT $6
        RETURNING {_SHOWN}
        """,
        (tenant_id, name, sealed, MAX_SECRETS, metadata, only_if_new),
    )
    entry = sync_log.changed(tenant_id, "secret", [name])
    if row := await sync_log.commit(store, change, entry, [tenant_id], SecretSet(name), actor):
        return _info(row)
    if await existing(store, tenant_id, [name]):
        raise RequestError(Code.NAME_TAKEN, f"there is a secret {name} already")
    raise RequestError(Code.TOO_MANY, f"a tenant has at most {MAX_SECRETS} secrets")


async def put_transient(store: Store, key: bytes, tenant_id: str, value: str) -> str:
    """Stores a value that must stay out of the event log, and returns a generated name for it.

    The secret lasts for as long as something refers to that name.
    """
    if len(value) > MAX_TRANSIENT_CHARACTERS:
        why = f"a header's value or a password has at most {MAX_TRANSIENT_CHARACTERS} characters"
        raise RequestError(Code.INVALID_REQUEST, why)
    name = _TRANSIENT + keys.derive(key, f"transient:{tenant_id}:{value}").hex()[:32]
    is_stored = await store.pool.fetchval(
        """
        INSERT INTO secrets (tenant_id, name, sealed, transient) SELECT $1, $2, $3, true
        WHERE $4 > (SELECT count(*) FROM secrets WHERE tenant_id = $1 AND name <> $2 AND transient)
        ON CONFLICT (tenant_id, name) DO UPDATE SET updated_at = now() RETURNING true
        """,
        *(tenant_id, name, _sealed(key, tenant_id, name, value), MAX_TRANSIENT_SECRETS),
    )
    if not is_stored:
        why = f"a tenant's rules and logins hold at most {MAX_TRANSIENT_SECRETS} different values"
        raise RequestError(Code.TOO_MANY, why)
    return name


def is_transient(name: str) -> bool:
    return name.startswith(_TRANSIENT)


async def prune_transient(store: Store) -> None:
    await store.pool.execute(
        """
        DELETE FROM secrets WHERE transient AND updated_at < now() - interval '10 minutes'
        AND name NOT IN (
            SELECT found #>> '{}'
            FROM (
                    SELECT document FROM sandboxes WHERE state <> 'deleted'
                    UNION ALL SELECT document FROM templates WHERE is_building
                    UNION ALL SELECT document FROM replicas WHERE region IS NOT NULL
                ) AS holders,
                unnest(ARRAY['$.**.secret', '$.**.registry_secret']::jsonpath[]) AS path,
                jsonb_path_query(document, path) AS found
            WHERE jsonb_typeof(found) = 'string'
        )
        """
    )


async def describe(
    store: Store, tenant_id: str, after: str = "", limit: int = MAX_SECRETS
) -> Batch[wire.SecretInfo]:
    """One page of the tenant's secrets, by name, limited in both count and bytes."""
    query = f"""
        SELECT {_SHOWN} FROM secrets WHERE tenant_id = $1 AND NOT transient AND name > $2
        ORDER BY name LIMIT {limit + 1:d}
    """
    query = within_bytes(query, "name", "metadata", wire.MAX_PAGE_BYTES)
    return batch_of(await store.pool.fetch(query, tenant_id, after), limit, _info)


async def find(store: Store, tenant_id: str, names: Iterable[str]) -> wire.SecretInfo | None:
    """The first secret, in order of name, that has one of these names."""
    query = f"""
        SELECT {_SHOWN} FROM secrets WHERE tenant_id = $1 AND NOT transient AND name = ANY($2)
        ORDER BY name
    """
    row = await store.pool.fetchrow(query, tenant_id, list(names))
    return _info(row) if row else None


async def existing(store: Store, tenant_id: str, names: Iterable[str]) -> set[str]:
    query = "SELECT name FROM secrets WHERE tenant_id = $1 AND name = ANY($2)"
    return {row[0] for row in await store.pool.fetch(query, tenant_id, list(names))}


async def values(store: Store, key: bytes, tenant_id: str, names: Iterable[str]) -> dict[str, str]:
    """Decrypts the named secrets, and leaves out those that do not exist."""
    query = "SELECT name, sealed FROM secrets WHERE tenant_id = $1 AND name = ANY($2)"
    return {
        name: keys.open_env(key, sealing_context(tenant_id, name), sealed)[name]
        for name, sealed in await store.pool.fetch(query, tenant_id, list(names))
    }


async def erase(store: Store, tenant_id: str, name: str, actor: str | None = None) -> None:
    query = "DELETE FROM secrets WHERE tenant_id = $1 AND name = $2 RETURNING name"
    change, entry = (
        Statement(query, (tenant_id, name)),
        sync_log.deleted(tenant_id, "secret", [name]),
    )
    if not await sync_log.commit(store, change, entry, [tenant_id], SecretDeleted(name), actor):
        raise RequestError(Code.NOT_FOUND, f"there is no secret {name}")


def sealing_context(tenant_id: str, name: str) -> str:
    """The associated data that binds a sealed value to its row."""
    return f"secret:{tenant_id}:{name}"


def _sealed(key: bytes, tenant_id: str, name: str, value: str) -> bytes:
    return keys.seal_env(key, sealing_context(tenant_id, name), {name: value})


def _info(row: asyncpg.Record) -> wire.SecretInfo:
    fields = {name: row[name] for name in wire.SecretInfo.__struct_fields__}
    return wire.SecretInfo(**fields | {"metadata": msgspec.json.decode(row["metadata"])})
