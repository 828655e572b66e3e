"""Creating, reading and changing sandboxes."""

from functools import partial
from typing import Annotated

from litestar import get, patch, post
from litestar.params import Parameter

from sandlot_api import cursors, inputs, inside, origins, policies, specs
from sandlot_api.caller import Caller, HttpRequest, caller_of
from sandlot_api.inputs import IdempotencyKey, Limit, MetadataFilter, Wait
from sandlot_api.openapi import takes
from sandlot_api.operations import Accepted, Intent, carry_out
from sandlot_shared import calls, telemetry, wire
from sandlot_shared.ids import Kind, new_id
from sandlot_shared.lifecycle import commands
from sandlot_shared.lifecycle.views import describe
from sandlot_shared.store import layers, sandboxes, streams, variables

States = Annotated[list[wire.SandboxState] | None, Parameter(query="state")]


@post("/sandboxes", operation_class=takes(wire.CreateSandbox), status_code=202)
async def create_sandbox(
    request: HttpRequest, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.CreateSandbox)
    claim = caller.claim(idempotency_key, "create", body)
    return await carry_out(caller, partial(_plan_create, caller, body), wait, claim)


@get("/sandboxes")
async def list_sandboxes(
    request: HttpRequest,
    states: States = None,
    name: str | None = None,
    metadata: MetadataFilter = None,
    include_deleted: bool = False,
    cursor: str | None = None,
    limit: Limit = 100,
) -> wire.Page[wire.SandboxInfo]:
    """Newest first."""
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
async def get_sandbox(request: HttpRequest, sandbox: str) -> wire.SandboxInfo:
    """`sandbox` is an id, a name or a unique id prefix, here and in every route."""
    caller = caller_of(request)
    return describe(await caller.sandbox(sandbox), caller.store.region)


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


async def _plan_create(caller: Caller, body: wire.CreateSandbox) -> Intent:
    region = caller.store.region
    inputs.check_env(body.env)
    if body.region not in (None, region):
        raise inputs.invalid("region", f"there is none called {body.region}; there is {region}")
    sandbox_id, operation_id = new_id(Kind.SANDBOX, region), new_id(Kind.OPERATION, region)
    companions: list[streams.Companion] = []
    origin = await origins.choose(caller, body, await policies.checked(caller, body.network))
    spec, options = origin.spec, origin.options
    if options.origin:
        companions.append(
            partial(layers.borrow, lender_id=origin.lender_id, layer_id=options.origin.id)
        )
    if body.env:
        key = caller.backend.encryption_key
        companions.append(partial(variables.save_env, key=key, holder=sandbox_id, env=body.env))
    trace = telemetry.traceparent()
    command = commands.Create(sandbox_id, caller.tenant_id, spec, operation_id, trace, options)
    return Intent(sandbox_id, command, companions)


ROUTES = [create_sandbox, list_sandboxes, get_sandbox, update_sandbox, get_metrics]
