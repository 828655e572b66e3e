"""What a tenant's creates get for the fields that they leave out. Its home region sets that."""

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol.wire import Defaults
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.store.database import Store
from sandlot_shared.store.grouping import lookup
from sandlot_shared.store.log import audit
from sandlot_shared.store.statements import Statement


async def load(store: Store, tenant_id: str) -> Defaults:
    row = await lookup(store, "SELECT defaults FROM tenants WHERE id = $1", tenant_id)
    return msgspec.json.decode(row[0], type=Defaults) if row and row[0] else Defaults()


async def put(store: Store, tenant_id: str, defaults: Defaults, actor: str | None) -> None:
    if (home := region_of(tenant_id, Kind.TENANT)) != store.region:
        raise RequestError(Code.INVALID_REQUEST, f"its defaults are set in its home region, {home}")
    # The version is a time, so that it still rises after the home region is restored from a backup.
    update = """
        UPDATE tenants SET defaults = $2, defaults_version = greatest(
            defaults_version + 1, (extract(epoch FROM now()) * 1000)::bigint
        )
        WHERE id = $1 AND defaults IS DISTINCT FROM $2 RETURNING id
    """
    changed = events.DefaultsChanged(tenant_id, defaults)
    await audit.commit_for_both(store, Statement(update, (tenant_id, defaults)), changed, actor)


async def import_copy(store: Store, tenant_id: str, defaults: Defaults, version: int) -> None:
    """Stores the defaults from the tenant's home region, unless later ones have arrived first."""
    update = """
        UPDATE tenants SET defaults = $2, defaults_version = $3
        WHERE id = $1 AND defaults_version < $3 RETURNING id
    """
    change = Statement(update, (tenant_id, defaults, version))
    await audit.commit_for_both(store, change, events.DefaultsChanged(tenant_id, defaults), None)
