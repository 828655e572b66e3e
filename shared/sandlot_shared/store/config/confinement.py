"""Which regions a tenant may use. None of its data is sent to any other."""

from collections.abc import Iterable

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.store.database import Store


async def load(store: Store, tenant_id: str) -> list[str] | None:
    """None if the tenant may use every region."""
    query = "SELECT regions FROM tenants WHERE id = $1"
    regions: list[str] | None = await store.pool.fetchval(query, tenant_id)
    return regions


async def allowed(store: Store, tenant_id: str, regions: Iterable[str]) -> list[str]:
    """Those of `regions` that the tenant may use, in the same order."""
    confined_to = await load(store, tenant_id)
    return [each for each in regions if confined_to is None or each in confined_to]


async def require(store: Store, tenant_id: str, *regions: str) -> None:
    confined_to = await load(store, tenant_id)
    for region in regions:
        if confined_to is not None and region not in confined_to:
            raise refusal(region, confined_to)


def refusal(region: str, confined_to: Iterable[str]) -> RequestError:
    why = f"this tenant is confined to {', '.join(confined_to)}, and may not use {region}"
    return RequestError(Code.PERMISSION_DENIED, why)
