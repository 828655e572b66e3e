"""Creating, reading and changing sandboxes."""

from functools import partial
from typing import Annotated

from litestar import get, patch, post
from litestar.params import Parameter, QueryParameter

from sandlot_api import cursors, inputs, inside, plans, specs
from sandlot_api.caller import HttpRequest, caller_of
from sandlot_api.inputs import IdempotencyKey, Limit, MetadataFilter, Regions, Wait
from sandlot_api.openapi import takes
from sandlot_api.operations import Accepted, carry_out
from sandlot_api.regions.spanning import Span
from sandlot_shared import calls, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.lifecycle.views import describe
from sandlot_shared.store import history, replay, sandboxes, streams

States = Annotated[list[wire.SandboxState] | None, QueryParameter(name="state")]
AsOf = Annotated[
    str | None, Parameter(description="As it was after the event of this id or cursor.")
]


@post("/sandboxes", operation_class=takes(wire.CreateSandbox), status_code=202)
async def create_sandbox(
    request: HttpRequest, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.CreateSandbox)
    claim = caller.claim(idempotency_key, "create", body)
    return await carry_out(caller, partial(plans.create, caller, body), wait, claim)


@get("/sandboxes")
async def list_sandboxes(
    request: HttpRequest,
    states: States = None,
    name: str | None = None,
    metadata: MetadataFilter = None,
    include_deleted: bool = False,
    cursor: str | None = None,
    limit: Limit = 100,
    regions: Regions = None,
) -> wire.Page[wire.SandboxInfo]:
    """Newest first."""
    if regions:
        return await Span(request, regions, cursor).sandboxes(limit)
    caller = caller_of(request)
    region = caller.store.region
    found = await sandboxes.search(
        caller.store,
        caller.tenant_id,
        limit=limit + 1,
        before=cursors.list_place(region, cursor),
        states=states or (),
        name=name,
        metadata=inputs.parse_metadata_filter(metadata),
        include_deleted=include_deleted,
    )
    return cursors.page_of(region, [describe(sandbox, region) for sandbox in found], limit)


@get("/sandboxes/{sandbox:str}")
async def get_sandbox(request: HttpRequest, sandbox: str, as_of: AsOf = None) -> wire.SandboxInfo:
    """`sandbox` is an id, a name or a unique id prefix, here and in every route."""
    caller = caller_of(request)
    store, (found, _) = caller.store, await caller.first_look(sandbox)
    if as_of is None:
        return describe(found, store.region)
    position = await history.position_of(store, caller.tenant_id, as_of)
    if position is None:
        try:
            position = cursors.event_place(store.region, as_of).position
        except Refusal:
            raise inputs.invalid("as_of", "is neither an event's id nor its cursor") from None
    if (then := await replay.sandbox_as_of(store, found.id, position)) is None:
        raise Refusal(Code.NOT_FOUND, f"sandbox {found.id} did not exist yet")
    return describe(then, store.region)


@patch("/sandboxes/{sandbox:str}", operation_class=takes(wire.UpdateSandbox))
async def update_sandbox(request: HttpRequest, sandbox: str) -> wire.SandboxInfo:
    """Giving `timeout_s` starts it anew."""
    caller = caller_of(request)
    update = specs.for_update(await inputs.read_body(request, wire.UpdateSandbox))
    found = await caller.sandbox(sandbox)
    change = await streams.execute(caller.store, found.id, update, loaded=found)
    return describe(change.sandbox, caller.store.region)


@get("/sandboxes/{sandbox:str}/metrics")
async def get_metrics(request: HttpRequest, sandbox: str) -> wire.Metrics:
    """Reading them neither wakes a sandbox nor keeps it awake."""
    return (await inside.one(caller_of(request), sandbox, calls.Measure(), calls.Usage)).metrics


ROUTES = [create_sandbox, list_sandboxes, get_sandbox, update_sandbox, get_metrics]
