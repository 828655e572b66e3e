"""Tenants' data keys, from which the key of each of their layers derives.

A data key is random and is kept only here, encrypted with the region's key. So a rotation of the
region's key rewrites no layer, and erasing the row makes the tenant's layers unreadable for good.
"""

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.runtime import keys
from sandlot_shared.store.database import Store
from sandlot_shared.store.statements import Statement

# Without the update, the loser of a race would get no row back.
_CREATE = """
    INSERT INTO data_keys SELECT id, $2 FROM tenants WHERE id = $1
    ON CONFLICT (tenant_id) DO UPDATE SET sealed = data_keys.sealed RETURNING sealed
"""


def sealing_context(tenant_id: str) -> str:
    return f"data-key:{tenant_id}"


async def ensure(store: Store, region_key: bytes, tenant_id: str) -> bytes:
    """Returns the tenant's data key, which is created at its first use."""
    context = sealing_context(tenant_id)
    query = "SELECT sealed FROM data_keys WHERE tenant_id = $1"
    if (sealed := await store.pool.fetchval(query, tenant_id)) is None:
        new = keys.seal_keys(region_key, context, {"key": keys.new_key()})
        if (sealed := await store.pool.fetchval(_CREATE, tenant_id, new)) is None:
            raise RequestError(Code.NOT_FOUND, f"there is no tenant {tenant_id}")
    return keys.open_keys(region_key, context, sealed)["key"]


def erase(tenant_id: str) -> Statement:
    """No process caches a data key, so this holds from the commit on."""
    return Statement("DELETE FROM data_keys WHERE tenant_id = $1", (tenant_id,))
