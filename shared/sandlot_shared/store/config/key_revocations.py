"""Revocations of API keys. Any region makes them, and none is ever undone.

A revocation lists the keys that it spares, of those that the revoked key has made. So a key that
it made in a region that had not heard of the revocation ends too, with no clock compared.
"""

from sandlot_shared.domain import events
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.store.config import sync_log
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit
from sandlot_shared.store.pool import Connection

# No key outlives its maker, so an expired one has no descendant that works.
_IS_UNEXPIRED = "(expires_at <= now()) IS NOT TRUE"
# A repeat changes nothing, unless it adds the cascade.
_RECORD = f"""
    INSERT INTO key_revocations (tenant_id, key_id, spared)
    SELECT $1, $2, ARRAY(
        SELECT id FROM api_keys AS made WHERE created_by = $2 AND NOT $3 AND {_IS_UNEXPIRED}
            AND (revoked_at IS NULL OR EXISTS (SELECT FROM api_keys WHERE created_by = made.id))
    )
    ON CONFLICT (key_id, tenant_id) DO UPDATE SET spared = '{{}}'
    WHERE $3 AND key_revocations.spared IS DISTINCT FROM '{{}}' RETURNING true
"""
_OF_ITS_TENANT = f"revocation.tenant_id IN (api_keys.tenant_id, '{audit.OPERATOR}')"
_UNSPARED = f"""
    WITH RECURSIVE unspared AS (
        SELECT api_keys.* FROM api_keys
        JOIN key_revocations AS revocation ON key_id = created_by AND {_OF_ITS_TENANT}
        WHERE (id = $1 OR created_by = $1) AND id <> ALL(spared) AND {_IS_UNEXPIRED}
        UNION SELECT api_keys.* FROM api_keys JOIN unspared ON api_keys.created_by = unspared.id
    )
    SELECT tenant_id, id FROM unspared ORDER BY created_at
"""
_END_KEYS = f"""
    UPDATE api_keys SET revoked_at = revocation.revoked_at FROM key_revocations AS revocation
    WHERE id = ANY($1) AND key_id = id AND {_OF_ITS_TENANT} AND api_keys.revoked_at IS NULL
    RETURNING api_keys.tenant_id, id
"""


async def revoke(
    store: Store, tenant_id: str, key_id: str, *, cascade: bool, actor: str | None
) -> None:
    """The key need not be known here yet. Then it ends on its arrival, if it is this tenant's."""
    async with store.pool.acquire() as connection, connection.transaction():
        await _lock(connection, key_id)
        is_known = await connection.fetchval("SELECT true FROM api_keys WHERE id = $1", key_id)
        is_new = await _record(connection, tenant_id, key_id, cascade)
        ended = await _enforce(connection, key_id)
        for owner, ended_id in [(tenant_id, key_id)] if is_new and not is_known else ended:
            text, values = audit.record(owner, events.KeyRevoked(ended_id), actor)
            await connection.execute(text, *values)


async def enforce_merged(store: Store, connection: Connection, key_id: str) -> None:
    """For a key or a revocation that has come from another region."""
    await _lock(connection, key_id)
    for owner, ended_id in await _enforce(connection, key_id):
        # Every region ends an unspared key by itself, so only the one that made it has the event.
        if ended_id != key_id and region_of(ended_id, Kind.KEY) == store.region:
            text, values = audit.record(owner, events.KeyRevoked(ended_id), None)
            await connection.execute(text, *values)


async def _lock(connection: Connection, key_id: str) -> None:
    """The first lock orders a key's arrival and its revocation. `issue_key` takes the second."""
    await connection.execute("SELECT pg_advisory_xact_lock(hashtext('sandlot.revocations'))")
    owner = "SELECT tenant_id FROM api_keys WHERE id = $1"
    await connection.execute(f"SELECT FROM tenants WHERE id = ({owner}) FOR NO KEY UPDATE", key_id)


async def _record(connection: Connection, tenant_id: str, key_id: str, cascade: bool) -> bool:
    if is_new := bool(await connection.fetchval(_RECORD, tenant_id, key_id, cascade)):
        text, values = sync_log.changed(tenant_id, "revocation", [key_id])
        await connection.execute(text, *values)
    return is_new


async def _enforce(connection: Connection, key_id: str) -> list[tuple[str, str]]:
    """Returns the tenant and the id of each key that it has ended."""
    unspared = await connection.fetch(_UNSPARED, key_id)
    for tenant_id, made_id in unspared:
        await _record(connection, tenant_id, made_id, cascade=True)
    ended = await connection.fetch(_END_KEYS, [key_id, *(row["id"] for row in unspared)])
    return [(row[0], row[1]) for row in ended]
