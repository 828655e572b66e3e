"""Operations on a sandbox that exists."""

import time
from functools import partial

from litestar import Response, delete, get, post

from sandlot_api import cursors, inputs, operations, plans
from sandlot_api.caller import HttpRequest, caller_of
from sandlot_api.inputs import IdempotencyKey, Limit, MetadataFilter, Wait
from sandlot_api.openapi import takes
from sandlot_api.operations import Accepted, Intent, carry_out
from sandlot_shared import wire
from sandlot_shared.events import Options
from sandlot_shared.store import history, layers, sandboxes, snapshots

_DELETE_BATCH = 500


@get("/operations")
async def list_operations(
    request: HttpRequest,
    kind: wire.OperationKind | None = None,
    cursor: str | None = None,
    limit: Limit = 100,
) -> wire.Page[wire.Operation]:
    """Newest first."""
    caller = caller_of(request)
    store, before = caller.store, cursors.number(caller.store.region, cursor)
    requests = await history.requests(store, caller.tenant_id, kind, before, limit + 1)
    ids = [str(each.event.operation_id) for each in requests[:limit]]
    found = {each.id: each for each in await sandboxes.operations(store, ids)}
    more = cursors.encode(store.region, requests[limit - 1].position) if requests[limit:] else None
    return wire.Page([found[each] for each in ids], more)


@get("/operations/{operation_id:str}")
async def get_operation(
    request: HttpRequest, operation_id: str, wait: Wait = None
) -> wire.Operation:
    return await operations.get(caller_of(request), operation_id, wait)


@post("/sandboxes/{sandbox:str}/pause", status_code=202)
async def pause_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    await inputs.read_body(request, wire.Request)
    return await _request(request, sandbox, "pause", Options(), wait, idempotency_key)


@post("/sandboxes/{sandbox:str}/suspend", status_code=202)
async def suspend_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    await inputs.read_body(request, wire.Request)
    return await _request(request, sandbox, "suspend", Options(), wait, idempotency_key)


@post("/sandboxes/{sandbox:str}/wake", status_code=202, operation_class=takes(wire.WakeSandbox))
async def wake_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    options = Options(memory=(await inputs.read_body(request, wire.WakeSandbox)).memory)
    return await _request(request, sandbox, "wake", options, wait, idempotency_key)


@post(
    "/sandboxes/{sandbox:str}/snapshots", status_code=202, operation_class=takes(wire.TakeSnapshot)
)
async def take_snapshot(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    body = await inputs.read_body(request, wire.TakeSnapshot)
    options = Options(name=body.name, ttl_s=body.ttl_s)
    return await _request(request, sandbox, "snapshot", options, wait, idempotency_key)


@post("/sandboxes/{sandbox:str}/fork", status_code=202, operation_class=takes(wire.ForkSandbox))
async def fork_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Ends once every child runs or has failed."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.ForkSandbox)
    plan = partial(plans.fork, caller, sandbox, body)
    return await carry_out(caller, plan, wait, caller.claim(idempotency_key, "fork", sandbox, body))


@post("/sandboxes/{sandbox:str}/rollback", status_code=202, operation_class=takes(wire.RollBack))
async def roll_back_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Leaves it running, in the snapshot's state. If that fails, it stays as it was."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.RollBack)

    async def plan() -> Intent:
        found = await caller.sandbox(sandbox)
        holder, snapshot = await snapshots.resolve(caller.store, caller.tenant_id, body.snapshot_id)
        if (holder.spec.template, holder.spec.size) != (found.spec.template, found.spec.size):
            raise inputs.invalid("snapshot_id", "is of a sandbox of another template or size")
        options = Options(origin=snapshot.layer, snapshot_id=snapshot.id, memory=body.memory)
        borrow = partial(layers.borrow, lender_id=holder.id, layer_id=snapshot.layer.id)
        return Intent(found.id, operations.command(caller, "rollback", options), [borrow])

    claim = caller.claim(idempotency_key, "rollback", sandbox, body)
    return await carry_out(caller, plan, wait, claim)


@delete("/sandboxes/{sandbox:str}", status_code=202)
async def delete_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    await inputs.read_body(request, wire.Request)
    return await _request(request, sandbox, "delete", Options(), wait, idempotency_key)


@delete("/sandboxes", status_code=202)
async def delete_sandboxes(
    request: HttpRequest, metadata: MetadataFilter = None, wait: Wait = None
) -> Response[wire.Page[wire.Operation]]:
    """Deletes every sandbox that has all of this metadata."""
    caller = caller_of(request)
    wanted = inputs.parse_metadata_filter(metadata)
    if not wanted:
        raise inputs.invalid("metadata", "give at least one key=value to say which to delete")
    deletes, before = [], None
    while batch := await sandboxes.search(
        caller.store, caller.tenant_id, limit=_DELETE_BATCH, before=before, metadata=wanted
    ):
        before = batch[-1].created_at, batch[-1].id
        for found in batch:
            intent = Intent(found.id, operations.command(caller, "delete", Options()))
            deletes.append(await operations.submit(caller, intent, None))
    if wait is not None:
        deadline = time.monotonic() + wait
        deletes = [
            await operations.get(caller, op.id, deadline - time.monotonic()) for op in deletes
        ]
    ended = wait is not None and all(operation.finished_at for operation in deletes)
    return Response(wire.Page(deletes, None), status_code=200 if ended else 202)


async def _request(
    request: HttpRequest,
    reference: str,
    kind: wire.OperationKind,
    options: Options,
    wait_s: float | None,
    idempotency_key: str | None,
) -> Accepted:
    caller = caller_of(request)
    plan = partial(plans.request, caller, reference, kind, options)
    claim = caller.claim(idempotency_key, kind, reference, options)
    return await carry_out(caller, plan, wait_s, claim)


ROUTES = [
    list_operations,
    get_operation,
    pause_sandbox,
    suspend_sandbox,
    wake_sandbox,
    take_snapshot,
    fork_sandbox,
    roll_back_sandbox,
    delete_sandbox,
    delete_sandboxes,
]
