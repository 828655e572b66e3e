"""Tenants' quotas, with what each has reserved."""

from collections.abc import Collection

import msgspec

from sandlot_shared.placement import Account, Quota
from sandlot_shared.store.database import Store


async def accounts(store: Store, tenant_ids: Collection[str]) -> dict[str, Account]:
    rows = await store.pool.fetch(
        """
        SELECT id, coalesce(quota, '{}'), coalesce(slots_used, 0), coalesce(memory_used_mib, 0)
        FROM unnest($1::text[]) AS id
        LEFT JOIN tenants USING (id) LEFT JOIN capacity ON holder = 'tenant ' || id
        """,
        list(tenant_ids),
    )
    return {row[0]: Account(msgspec.json.decode(row[1], type=Quota), *row[2:]) for row in rows}


async def put(store: Store, tenant_id: str, quota: Quota) -> None:
    await store.pool.execute("UPDATE tenants SET quota = $2 WHERE id = $1", tenant_id, quota)
