"""Tenants' quotas, with what each has reserved."""

from typing import Any

import msgspec

from sandlot_shared.placement import Account, Quota
from sandlot_shared.store.database import Store

ALL = """
    SELECT id, coalesce(quota, '{}'), coalesce(slots_used, 0), coalesce(memory_used_mib, 0)
    FROM tenants LEFT JOIN capacity ON holder = 'tenant ' || id
"""


async def account(store: Store, tenant_id: str) -> Account:
    return from_row(await store.pool.fetchrow(f"{ALL} WHERE id = $1", tenant_id))


def from_row(row: Any) -> Account:
    return Account(msgspec.json.decode(row[1], type=Quota), *row[2:])


async def put(store: Store, tenant_id: str, quota: Quota) -> None:
    await store.pool.execute("UPDATE tenants SET quota = $2 WHERE id = $1", tenant_id, quota)
