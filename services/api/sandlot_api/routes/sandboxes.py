"""Creating, reading and changing sandboxes."""

from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from litestar import get, patch, post
from litestar.params import Parameter, QueryParameter

from sandlot_api import sandbox_client
from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, Limit, MetadataFilter, Regions, Wait
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import READ, USE
from sandlot_api.regions import creates, following, moving
from sandlot_api.regions.fanout import RegionFanout
from sandlot_api.usecases import feeds, policies, sandbox_requests, specs, withholding
from sandlot_api.usecases.operations import Accepted, accepted
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.domain.sandbox.views import describe
from sandlot_shared.protocol import calls, wire
from sandlot_shared.protocol.subscriptions import Place
from sandlot_shared.store.log import history, replay
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import sandboxes

States = Annotated[list[wire.SandboxState] | None, QueryParameter(name="state")]
Search = Annotated[
    list[str] | None,
    Parameter(
        max_items=16,
        description="Part of a name, template, cause or metadata, in any case, or the start of an "
        "id. All must match.",
    ),
]
AsOf = Annotated[
    str | None, Parameter(description="As it was after the event of this id or cursor.")
]


@post("/sandboxes", opt=USE, operation_class=takes(wire.CreateSandbox), status_code=202)
async def create_sandbox(
    request: HttpRequest, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.CreateSandbox)
    claim = caller.claim(idempotency_key, "create", body)
    plan = partial(sandbox_requests.create, caller, creates.after_failover(request, body))
    return accepted(await creates.submit(request, body, plan, wait, claim), wait)


@get("/sandboxes", opt=READ)
async def list_sandboxes(
    request: HttpRequest,
    states: States = None,
    name: str | None = None,
    metadata: MetadataFilter = None,
    search: Search = None,
    include_deleted: bool = False,
    cursor: str | None = None,
    limit: Limit = 100,
    regions: Regions = None,
) -> wire.Page[wire.SandboxInfo]:
    """Newest first."""
    if regions:
        return await (await RegionFanout.over(request, regions, cursor)).sandboxes(limit)
    caller = caller_of(request)
    region = caller.store.region
    await caller.backend.fence.after_first_polls()
    found = await sandboxes.search(
        caller.store,
        caller.tenant_id,
        limit=limit,
        before=cursors.list_place(region, cursor),
        states=states or (),
        name=name,
        metadata=inputs.parse_metadata_filter(metadata),
        words=search or (),
        include_deleted=include_deleted,
    )
    return cursors.page_of(region, found, limit, partial(_shown, caller))


@get("/sandboxes/{sandbox:str}", opt=READ)
async def get_sandbox(request: HttpRequest, sandbox: str, as_of: AsOf = None) -> wire.SandboxInfo:
    """`sandbox` is an id, a name or a unique id prefix, here and in every route."""
    caller = caller_of(request)
    store, found = caller.store, await caller.sandbox(sandbox)
    if as_of is None:
        return _shown(caller, found)
    position = await history.position_of(store, caller.tenant_id, as_of)
    if position is None:
        try:
            position = (await following.place_of(store, found.id, as_of)).position
        except RequestError:
            raise inputs.invalid("as_of", "is neither an event's id nor its cursor") from None
    if (last_kept := await history.last_kept(store, position)) is not None:
        raise feeds.lost_cursor(store, Place(last_kept))
    if (then := await replay.as_of(store, found, position)) is None:
        raise RequestError(Code.NOT_FOUND, f"sandbox {found.id} did not exist yet")
    return _shown(caller, then)


@patch("/sandboxes/{sandbox:str}", opt=USE, operation_class=takes(wire.UpdateSandbox))
async def update_sandbox(request: HttpRequest, sandbox: str) -> wire.SandboxInfo:
    """Giving `timeout_s` starts it anew."""
    caller = caller_of(request)
    update = specs.for_update(await inputs.read_body(request, wire.UpdateSandbox))
    found = await caller.sandbox(sandbox)
    await policies.check_ports(caller, update.public_ports)
    await moving.check_replica_region(caller, update.replica_region)
    change = await append(
        caller.store, sandboxes.SANDBOXES, found.id, update, actor=caller.key_id, loaded=found
    )
    return _shown(caller, change.state)


@get("/sandboxes/{sandbox:str}/metrics", opt=READ)
async def get_metrics(request: HttpRequest, sandbox: str) -> wire.Metrics:
    """Reading them neither wakes a sandbox nor keeps it awake."""
    return (
        await sandbox_client.collect_one(
            caller_of(request), sandbox, calls.GetMetrics(), calls.Usage
        )
    ).metrics


def _shown(caller: Caller, sandbox: Sandbox) -> wire.SandboxInfo:
    info = describe(sandbox, sandbox.region, datetime.now(UTC))
    return info if caller.may_see_inside else withholding.sandbox(info)


ROUTES = [create_sandbox, list_sandboxes, get_sandbox, update_sandbox, get_metrics]
