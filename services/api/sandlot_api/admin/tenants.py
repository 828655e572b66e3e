"""Tenants, with their quotas, ceilings, defaults, regions and usage, each by its name."""

from datetime import UTC, datetime

import msgspec
from litestar import get, patch, post, put

from sandlot_api.admin.operator import operator_of
from sandlot_api.http import inputs
from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.inputs import Limit
from sandlot_api.http.openapi import takes
from sandlot_api.regions import usage
from sandlot_api.routes.events import Moment
from sandlot_api.routes.usage import Regions
from sandlot_shared.domain.placement import Quota
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import (
    ceilings,
    confinement,
    defaults,
    quotas,
    revocations,
    sync,
    tenants,
)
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


@get("/tenants/{tenant:str}/regions")
async def get_confinement(request: HttpRequest, tenant: str) -> wire.Confinement:
    store = operator_of(request).store
    return wire.Confinement(await confinement.load(store, await tenants.find_tenant(store, tenant)))


@put("/tenants/{tenant:str}/regions", operation_class=takes(wire.PutConfinement))
async def put_confinement(request: HttpRequest, tenant: str) -> wire.Confinement:
    """Confines the tenant to these regions. The others drop their copies of its configuration."""
    operator, body = operator_of(request), await inputs.read_body(request, wire.PutConfinement)
    store, backend = operator.store, operator.backend
    tenant_id = await tenants.find_tenant(store, tenant)
    regions = sorted(set(body.regions)) if body.regions else None
    others = backend.peers.others if backend else []
    known = [store.region, *others]
    if backend and (unknown := set(regions or ()) - set(known)):
        why = f"there is none called {min(unknown)}; there is {', '.join(known)}"
        raise inputs.invalid("regions", why)
    await confinement.put(store, tenant_id, regions, operator.key_id)
    if backend:
        await backend.config_sync.discard_obsolete(tenant_id)
    told = await operator.announce(tenant_id)
    return wire.Confinement(regions, [each for each in others if each not in told])


@get("/tenants/{tenant:str}/usage")
async def get_tenant_usage(
    request: HttpRequest,
    tenant: str,
    since: Moment = None,
    until: Moment = None,
    regions: Regions = "all",
) -> wire.Usage:
    """By default in all regions, from the start of the month, in UTC, until now."""
    operator, period = operator_of(request), period_of(since, until, datetime.now(UTC))
    store, tenant_id = operator.store, await tenants.find_tenant(operator.store, tenant)
    if backend := operator.backend:
        counted = await usage.regions_for(backend, tenant_id, regions, even_outside=True)
        total, _ = await usage.add_up(backend, usage.Query(tenant_id, *period), counted)
        return total
    await history.number_committed(store, tenant_id)
    total = await usage_of(store, tenant_id, *period)
    total.unreachable_regions = await sync.known_regions(store)
    return total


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
    get_confinement,
    put_confinement,
    get_tenant_usage,
    revoke_stream_credentials,
]
