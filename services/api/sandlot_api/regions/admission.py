"""Whether this region can take another's sandbox, or keep its replica."""

from functools import partial

import asyncpg
from msgspec.structs import replace

from sandlot_api.http.caller import Backend, Caller
from sandlot_api.regions.rpc import Topic
from sandlot_api.usecases import policies
from sandlot_shared.domain import placement
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import Original, Spec
from sandlot_shared.domain.placement import Demand, NoRoom, Origin
from sandlot_shared.domain.sandbox.capacity import built_in_template
from sandlot_shared.domain.sandbox.commands import TakenNames as TakenNames
from sandlot_shared.store import Store
from sandlot_shared.store.config import confinement, quotas, secrets
from sandlot_shared.store.projections import volumes
from sandlot_shared.store.state import erasures, workers

_Question = tuple[str, str, Original]
PREFLIGHT: Topic[_Question, None] = Topic("replica.preflight", _Question, None)


def serve(backend: Backend) -> None:
    PREFLIGHT.serve(backend.peers, partial(_preflight, backend))


async def _preflight(backend: Backend, question: _Question) -> None:
    await check(backend, *question)


async def check(backend: Backend, tenant_id: str, sandbox_id: str, original: Original) -> None:
    """Nothing is reserved. A replica needs no room, since it starts no VM."""
    store = backend.store
    await require_tenant(store, tenant_id)
    if not original.is_moving:
        return
    try:
        await _check_spec(Caller(backend, tenant_id), original.spec)
        await _check_room(store, tenant_id, sandbox_id, original)
        if not original.is_rescue:
            await _check_volume_quota(store, tenant_id, original.spec)
    except RequestError as refusal:
        why = f"the region {store.region} cannot take it: {refusal.message}"
        raise RequestError(refusal.code, why) from None


async def require_tenant(store: Store, tenant_id: str) -> None:
    """Whether this region may be given any of the tenant's data."""
    if await erasures.among(store, [tenant_id]):
        why = f"the tenant was erased in the region {store.region}"
        raise RequestError(Code.PERMISSION_DENIED, why)
    if not await store.pool.fetchval("SELECT true FROM tenants WHERE id = $1", tenant_id):
        raise RequestError(Code.UNAVAILABLE, f"the region {store.region} lacks the tenant so far")
    await confinement.require(store, tenant_id, store.region)


async def taken_names(store: Store, tenant_id: str, spec: Spec) -> TakenNames:
    query = "SELECT true FROM sandboxes WHERE tenant_id = $1 AND name = $2 AND state <> 'deleted'"
    is_taken = await store.pool.fetchval(query, tenant_id, spec.name)
    query = "SELECT name FROM volumes WHERE tenant_id = $1 AND name = ANY($2)"
    rows = await store.pool.fetch(
        query, tenant_id, [e.name for e in spec.volumes if not e.read_only]
    )
    return TakenNames(bool(is_taken), tuple(row[0] for row in rows))


async def _check_spec(caller: Caller, spec: Spec) -> None:
    taken = await taken_names(caller.store, caller.tenant_id, spec)
    if taken.volumes:
        raise RequestError(Code.NAME_TAKEN, f"another volume there is called {taken.volumes[0]}")
    if taken.sandbox:
        raise RequestError(Code.NAME_TAKEN, f"another sandbox there is called {spec.name}")
    stored = tuple(each for each in spec.network.inject if not secrets.is_transient(each.secret))
    await policies.checked(caller, replace(spec.network, inject=stored))
    await policies.check_ports(caller, spec.public_ports)


async def _check_volume_quota(store: Store, tenant_id: str, spec: Spec) -> None:
    if size_mib := sum(each.size_mib for each in spec.volumes if not each.read_only):
        text, values = volumes.quota_guard(tenant_id, size_mib)
        try:
            await store.pool.execute(f"SELECT {text}", *values)
        except asyncpg.CheckViolationError as error:
            raise volumes.explain_guard(error.constraint_name) or error from None


async def _check_room(store: Store, tenant_id: str, sandbox_id: str, original: Original) -> None:
    """One that will not be woken needs only a worker that could ever wake it."""
    spec, layer, at = original.spec, original.layer, original.created_at
    fleet, template = await workers.list_workers(store), built_in_template(spec)
    if not any(each.live for each in fleet):
        raise RequestError(Code.UNSATISFIABLE, "it has no live worker")
    if reason := placement.never_fits(spec.size, template, fleet):
        raise RequestError(Code.UNSATISFIABLE, reason)
    origin = Origin(layer.id, "", layer.capture, layer.capture.memory) if layer else None
    demand = Demand(
        sandbox_id, "", tenant_id, spec.size, at, at, origin, template, original.is_rescue
    )
    account = await quotas.account(store, tenant_id)
    for choice in placement.place(demand, fleet), placement.over_quota(demand, account):
        if isinstance(choice, NoRoom) and (original.wakes or choice.hopeless):
            raise RequestError(Code.UNSATISFIABLE, choice.failure.message)
