"""The erasure of tenants. A call only records it, and the scheduler carries it out."""

from typing import Annotated

from litestar import delete, get
from litestar.params import Parameter

from sandlot_api.admin.operator import operator_of
from sandlot_api.http import inputs
from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.inputs import Limit
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import tenants
from sandlot_shared.store.state import erasures

Confirm = Annotated[str, Parameter(max_length=64, description="The tenant's id.")]


@delete("/tenants/{tenant:str}", status_code=202)
async def erase_tenant(
    request: HttpRequest, tenant: str, confirm: Confirm = ""
) -> wire.ErasureInfo:
    """Shuts the tenant out, and begins to erase all that it has. This cannot be undone.

    The name is free at once. Since `confirm` is an id, a retry cannot hit its next holder.
    """
    operator = operator_of(request)
    store = operator.store
    for begun in await erasures.list_erasures(store, confirm):
        if begun.name == tenant:
            return begun
    if await tenants.find_tenant(store, tenant) != confirm:
        raise inputs.invalid("confirm", f"give the id of the tenant {tenant}, to erase it for good")
    await erasures.begin(store, confirm, operator.key_id)
    return await erasures.describe(store, confirm)


@get("/erasures")
async def list_erasures(
    request: HttpRequest, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.ErasureInfo]:
    """Oldest first."""
    operator = operator_of(request)
    return operator.page(await erasures.list_erasures(operator.store), cursor, limit)


@get("/erasures/{tenant_id:str}")
async def get_erasure(request: HttpRequest, tenant_id: str) -> wire.ErasureInfo:
    return await erasures.describe(operator_of(request).store, tenant_id)


ROUTES = [erase_tenant, list_erasures, get_erasure]
