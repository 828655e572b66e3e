"""Tenants' quotas, and the capacity that each tenant has reserved."""

from collections.abc import Collection
from typing import Any

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.placement import Account, Quota
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit

ALL = """
    SELECT id, coalesce(quota, '{}'), coalesce(slots_used, 0), coalesce(memory_used_mib, 0),
        coalesce(disk_used_mib, 0)
    FROM tenants, LATERAL (
        SELECT sum(slots_used) AS slots_used, sum(memory_used_mib)::bigint AS memory_used_mib,
            sum(disk_used_mib)::bigint AS disk_used_mib
        FROM capacity WHERE holder = 'tenant ' || id
    ) AS used
"""


async def account(store: Store, tenant_id: str) -> Account:
    return from_row(await store.pool.fetchrow(f"{ALL} WHERE id = $1", tenant_id))


def from_row(row: Any) -> Account:
    return Account(msgspec.json.decode(row[1], type=Quota), *row[2:])


async def put(
    store: Store,
    tenant_id: str,
    quota: Quota,
    actor: str | None = None,
    only: Collection[str] = Quota.__struct_fields__,
) -> Quota:
    """Takes from `quota` the limits that `only` names, and returns the tenant's new quota."""
    async with store.pool.acquire() as connection, connection.transaction():
        lock = "SELECT coalesce(quota, '{}') FROM tenants WHERE id = $1 FOR NO KEY UPDATE"
        if (stored := await connection.fetchval(lock, tenant_id)) is None:
            raise RequestError(Code.NOT_FOUND, f"there is no tenant {tenant_id}")
        old = msgspec.json.decode(stored, type=Quota)
        new = msgspec.structs.replace(old, **{field: getattr(quota, field) for field in only})
        if new != old:
            await connection.execute("UPDATE tenants SET quota = $2 WHERE id = $1", tenant_id, new)
            changed = events.QuotaChanged(msgspec.to_builtins(new), tenant_id)
            for history in (tenant_id, audit.OPERATOR):
                text, values = audit.record(history, changed, actor)
                await connection.execute(text, *values)
    return new
