"""Tenants, with their quotas, ceilings, defaults and usage. A tenant is given by its name."""

from datetime import UTC, datetime

import msgspec
from litestar import get, patch, post, put

from sandlot_api.admin.operator import operator_of
from sandlot_api.http import inputs
from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.inputs import Limit
from sandlot_api.http.openapi import takes
from sandlot_api.routes.events import Moment
from sandlot_shared.domain.placement import Quota
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import ceilings, defaults, quotas, revocations, tenants
from sandlot_shared.store.log import history
from sandlot_shared.store.log.usage import period_of, usage_of


@put("/tenants/{tenant:str}")
async def put_tenant(request: HttpRequest, tenant: str) -> wire.TenantInfo:
    """Adds a tenant, unless it exists."""
    operator = operator_of(request)
    inputs.check_name("a tenant's name", tenant)
    await tenants.ensure_tenant(operator.store, tenant, operator.key_id)
    return await tenants.describe_tenant(operator.store, tenant)


@get("/tenants")
async def list_tenants(
    request: HttpRequest, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.TenantInfo]:
    """Oldest first. A tenant from another region is called `NAME@REGION`."""
    operator = operator_of(request)
    return operator.page(await tenants.list_tenants(operator.store), cursor, limit)


@get("/tenants/{tenant:str}")
async def get_tenant(request: HttpRequest, tenant: str) -> wire.TenantInfo:
    return await tenants.describe_tenant(operator_of(request).store, tenant)


@get("/tenants/{tenant:str}/quota")
async def get_quota(request: HttpRequest, tenant: str) -> wire.QuotaInfo:
    store = operator_of(request).store
    return _shown((await quotas.account(store, await tenants.find_tenant(store, tenant))).quota)


@patch("/tenants/{tenant:str}/quota", operation_class=takes(wire.ChangeQuota))
async def change_quota(request: HttpRequest, tenant: str) -> wire.QuotaInfo:
    operator = operator_of(request)
    given = msgspec.to_builtins(await inputs.read_body(request, wire.ChangeQuota))
    tenant_id = await tenants.find_tenant(operator.store, tenant)
    quota = await quotas.put(operator.store, tenant_id, Quota(**given), operator.key_id, given)
    return _shown(quota)


@get("/tenants/{tenant:str}/ceiling")
async def get_ceiling(request: HttpRequest, tenant: str) -> wire.Ceiling:
    store = operator_of(request).store
    return await ceilings.load(store, await tenants.find_tenant(store, tenant))


@put("/tenants/{tenant:str}/ceiling", operation_class=takes(wire.Ceiling))
async def put_ceiling(request: HttpRequest, tenant: str) -> wire.Ceiling:
    """Replaces the ceiling, in every region. `{}` lifts it.

    Within seconds, sandboxes that are beyond it are narrowed to it, and such builds are canceled.
    """
    operator, body = operator_of(request), await inputs.read_bytes(request)
    if not body:  # Elsewhere it counts as `{}`, which here would lift the ceiling by accident.
        raise inputs.invalid("the body", "is empty; send {} to lift the ceiling")
    tenant_id = await tenants.find_tenant(operator.store, tenant)
    ceiling = inputs.decode(body, wire.Ceiling)
    return await ceilings.put(operator.store, tenant_id, ceiling, operator.key_id)


@get("/tenants/{tenant:str}/defaults")
async def get_defaults(request: HttpRequest, tenant: str) -> wire.Defaults:
    store = operator_of(request).store
    return await defaults.load(store, await tenants.find_tenant(store, tenant))


@put("/tenants/{tenant:str}/defaults", operation_class=takes(wire.Defaults))
async def put_defaults(request: HttpRequest, tenant: str) -> wire.Defaults:
    """Replaces the defaults, in every region. Sandboxes that exist stay as they are."""
    operator, body = operator_of(request), await inputs.read_body(request, wire.Defaults)
    tenant_id = await tenants.find_tenant(operator.store, tenant)
    await defaults.put(operator.store, tenant_id, body, operator.key_id)
    return body


@get("/tenants/{tenant:str}/usage")
async def get_tenant_usage(
    request: HttpRequest, tenant: str, since: Moment = None, until: Moment = None
) -> wire.Usage:
    """In this region. By default from the start of the month, in UTC, until now."""
    store, period = operator_of(request).store, period_of(since, until, datetime.now(UTC))
    tenant_id = await tenants.find_tenant(store, tenant)
    await history.number_committed(store, tenant_id)
    async with operator_of(request).usage_reports:
        return await usage_of(store, tenant_id, *period)


@post("/tenants/{tenant:str}/stream/revoke", status_code=204)
async def revoke_stream_credentials(request: HttpRequest, tenant: str) -> None:
    """Revokes all credentials for its JetStream stream, which starts over under a new name."""
    operator = operator_of(request)
    tenant_id = await tenants.find_tenant(operator.store, tenant)
    await revocations.revoke_reader(operator.store, tenant_id, operator.key_id)


def _shown(quota: Quota) -> wire.QuotaInfo:
    return wire.QuotaInfo(**msgspec.structs.asdict(quota))


ROUTES = [
    put_tenant,
    list_tenants,
    get_tenant,
    get_quota,
    change_quota,
    get_ceiling,
    put_ceiling,
    get_defaults,
    put_defaults,
    get_tenant_usage,
    revoke_stream_credentials,
]
