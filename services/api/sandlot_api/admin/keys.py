"""Tenants' API keys, and the operators' own keys."""

from typing import Annotated

from litestar import delete, get, post
from litestar.params import Parameter

from sandlot_api.admin.operator import operator_of
from sandlot_api.http import inputs
from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.inputs import Limit
from sandlot_api.http.openapi import takes
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import operator_keys, tenants

Cascade = Annotated[bool, Parameter(description="Also revoke the keys that descend from it.")]


@post("/tenants/{tenant:str}/keys", operation_class=takes(wire.CreateKey))
async def create_tenant_key(request: HttpRequest, tenant: str) -> wire.NewKey:
    """Issues an API key, which works in all the tenant's regions."""
    operator, body = operator_of(request), await inputs.read_body(request, wire.CreateKey)
    tenant_id = await tenants.find_tenant(operator.store, tenant)
    issued = await tenants.issue_key(
        operator.store,
        tenant_id,
        label=body.label,
        scopes=body.scopes,
        expires_in_s=body.expires_in_s,
        actor=operator.key_id,
    )
    await operator.announce(tenant_id)
    return issued


@get("/keys")
async def list_tenant_keys(
    request: HttpRequest, tenant: str | None = None, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[tenants.TenantsKey]:
    """Lists the API keys of one tenant or of all, oldest first."""
    operator = operator_of(request)
    if tenant is not None:
        await tenants.find_tenant(operator.store, tenant)  # Or else a 404.
    found = await tenants.list_keys(operator.store)
    return operator.page((each for each in found if tenant in (None, each.tenant)), cursor, limit)


@delete("/keys/{key_id:str}")
async def revoke_tenant_key(request: HttpRequest, key_id: str, cascade: Cascade = False) -> None:
    operator = operator_of(request)
    if operator.backend:
        await operator.backend.config_sync.revoke_key(key_id, None, cascade, operator.key_id)
    else:
        await tenants.revoke_key(operator.store, key_id, cascade=cascade, actor=operator.key_id)


@post("/operator-keys", operation_class=takes(wire.CreateOperatorKey))
async def create_operator_key(request: HttpRequest) -> wire.NewOperatorKey:
    operator, body = operator_of(request), await inputs.read_body(request, wire.CreateOperatorKey)
    return await operator_keys.issue(operator.store, body.label, operator.key_id)


@get("/operator-keys")
async def list_operator_keys(
    request: HttpRequest, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.OperatorKeyInfo]:
    """Oldest first."""
    operator = operator_of(request)
    return operator.page(await operator_keys.list_keys(operator.store), cursor, limit)


@delete("/operator-keys/{key_id:str}")
async def revoke_operator_key(request: HttpRequest, key_id: str) -> None:
    """A key cannot revoke itself, so that one working key is always left."""
    operator = operator_of(request)
    if key_id == operator.key_id:
        raise inputs.invalid("key_id", "is the calling key; make another, and call with that")
    await operator_keys.revoke(operator.store, key_id, operator.key_id)


ROUTES = [
    create_tenant_key,
    list_tenant_keys,
    revoke_tenant_key,
    create_operator_key,
    list_operator_keys,
    revoke_operator_key,
]
