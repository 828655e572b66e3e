"""What a tenant's creates get for the fields that they leave out."""

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.protocol.wire import Defaults
from sandlot_shared.store.config import sync_log
from sandlot_shared.store.database import Store
from sandlot_shared.store.grouping import lookup
from sandlot_shared.store.log import audit
from sandlot_shared.store.statements import Statement


async def load(store: Store, tenant_id: str) -> Defaults:
    row = await lookup(store, "SELECT defaults FROM tenants WHERE id = $1", tenant_id)
    return msgspec.json.decode(row[0], type=Defaults) if row and row[0] else Defaults()


async def put(store: Store, tenant_id: str, defaults: Defaults, actor: str | None) -> None:
    update = """
        UPDATE tenants SET defaults = $2 WHERE id = $1 AND defaults IS DISTINCT FROM $2 RETURNING id
    """
    change = Statement(update, (tenant_id, defaults))
    entry, event = (
        sync_log.changed(tenant_id, "defaults"),
        events.DefaultsChanged(tenant_id, defaults),
    )
    await sync_log.commit(store, change, entry, (tenant_id, audit.OPERATOR), event, actor)
