"""Operations: listing, reading and canceling them, and those on a sandbox that exists."""

import asyncio
import time
from functools import partial
from operator import itemgetter
from typing import Annotated

from litestar import Response, delete, get, post
from litestar.params import Parameter, QueryParameter

from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, Limit, MetadataFilter, Wait
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import READ, USE
from sandlot_api.regions import moving
from sandlot_api.usecases import (
    batch_requests,
    operations,
    sandbox_requests,
    template_requests,
    withholding,
)
from sandlot_api.usecases.operations import Accepted, Intent, submit_and_respond
from sandlot_shared.domain.events import (
    DeleteOptions,
    Options,
    SnapshotOptions,
    SuspendOptions,
    WakeOptions,
)
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import wire
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.projections.operations import search

# Their operations fit one page.
MAX_DELETES = 10_000
_DELETE_BATCH = 500

Kinds = Annotated[list[wire.OperationKind] | None, QueryParameter(name="kind")]
States = Annotated[list[wire.OperationState] | None, QueryParameter(name="state")]
TargetId = Annotated[
    str | None, Parameter(description="The id of a sandbox, a snapshot, a template or a volume.")
]
Commit = Annotated[
    bool, Parameter(description="False drops what it wrote to volumes since their last commit.")
]
TemplateName = Annotated[
    str | None, Parameter(description="In place of `target_id`, a template's name.")
]


@get("/operations", opt=READ)
async def list_operations(
    request: HttpRequest,
    kind: Kinds = None,
    states: States = None,
    target_id: TargetId = None,
    template: TemplateName = None,
    cursor: str | None = None,
    limit: Limit = 100,
) -> wire.Page[wire.Operation]:
    """Newest first."""
    caller = caller_of(request)
    if template is not None:
        if target_id is not None:
            raise inputs.invalid("template", "does not go with target_id")
        target_id = template_requests.id_of(caller, template)
    inputs.check_target_id(target_id)
    store, before = caller.store, cursors.number(caller.store.region, cursor)
    found = await search(
        store,
        caller.tenant_id,
        limit=limit,
        before=before,
        kinds=kind or (),
        states=states or (),
        target_id=target_id,
    )
    return cursors.page(
        store.region, found, limit, itemgetter(0), lambda each: _shown(caller, each[1])
    )


@get("/operations/{operation_id:str}", opt=READ)
async def get_operation(
    request: HttpRequest, operation_id: str, wait: Wait = None
) -> wire.Operation:
    caller = caller_of(request)
    return _shown(
        caller, await moving.until_woken(caller, operations.get(caller, operation_id, wait), wait)
    )


@post("/operations/{operation_id:str}/cancel", opt=USE, status_code=200)
async def cancel_operation(request: HttpRequest, operation_id: str) -> wire.Operation:
    """Cancels one that is queued, or a running build or batch. A create's sandbox is deleted."""
    await inputs.read_body(request, wire.Request)
    return await operations.cancel(caller_of(request), operation_id)


@post("/sandboxes/{sandbox:str}/pause", opt=USE, status_code=202)
async def pause_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    await inputs.read_body(request, wire.Request)
    return await _request(request, sandbox, "pause", Options(), wait, idempotency_key)


@post(
    "/sandboxes/{sandbox:str}/suspend",
    opt=USE,
    status_code=202,
    operation_class=takes(wire.SuspendSandbox),
)
async def suspend_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    options = SuspendOptions(memory=(await inputs.read_body(request, wire.SuspendSandbox)).memory)
    return await _request(request, sandbox, "suspend", options, wait, idempotency_key)


@post(
    "/sandboxes/{sandbox:str}/wake",
    opt=USE,
    status_code=202,
    operation_class=takes(wire.WakeSandbox),
)
async def wake_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    options = WakeOptions(memory=(await inputs.read_body(request, wire.WakeSandbox)).memory)
    return await _request(request, sandbox, "wake", options, wait, idempotency_key)


@post(
    "/sandboxes/{sandbox:str}/snapshots",
    opt=USE,
    status_code=202,
    operation_class=takes(wire.TakeSnapshot),
)
async def take_snapshot(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    body = await inputs.read_body(request, wire.TakeSnapshot)
    options = SnapshotOptions(name=body.name, ttl_s=body.ttl_s, memory=body.memory)
    return await _request(request, sandbox, "snapshot", options, wait, idempotency_key)


@post(
    "/sandboxes/{sandbox:str}/fork",
    opt=USE,
    status_code=202,
    operation_class=takes(wire.ForkSandbox),
)
async def fork_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Ends once every child runs or has failed."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.ForkSandbox)
    plan = partial(sandbox_requests.fork, caller, sandbox, body)
    return await submit_and_respond(
        caller, plan, wait, caller.claim(idempotency_key, "fork", sandbox, body)
    )


@post(
    "/sandboxes/{sandbox:str}/rollback",
    opt=USE,
    status_code=202,
    operation_class=takes(wire.RollBack),
)
async def roll_back_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Leaves it running, in the snapshot's state. If that fails, it stays as it was."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.RollBack)

    plan = partial(sandbox_requests.roll_back, caller, sandbox, body)
    claim = caller.claim(idempotency_key, "rollback", sandbox, body)
    return await submit_and_respond(caller, plan, wait, claim)


@post(
    "/sandboxes/{sandbox:str}/move",
    opt=USE,
    status_code=202,
    operation_class=takes(wire.MoveSandbox),
)
async def move_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Succeeds once the other region owns it. `wait` then also waits for its wake there."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.MoveSandbox)
    plan = partial(moving.plan, caller, sandbox, body.region)
    claim = caller.claim(idempotency_key, "move", sandbox, body)
    move = operations.submit_once(caller, plan, wait, claim)
    return operations.accepted(await moving.until_woken(caller, move, wait), wait)


@post(
    "/sandboxes/{sandbox:str}/resize",
    opt=USE,
    status_code=202,
    operation_class=takes(wire.ResizeSandbox),
)
async def resize_sandbox(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Leaves it running, with its files, at the new size. If that fails, it keeps its size."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.ResizeSandbox)
    plan = partial(sandbox_requests.resize, caller, sandbox, body)
    claim = caller.claim(idempotency_key, "resize", sandbox, body)
    return await submit_and_respond(caller, plan, wait, claim)


@delete("/sandboxes/{sandbox:str}", opt=USE, status_code=202)
async def delete_sandbox(
    request: HttpRequest,
    sandbox: str,
    commit: Commit = True,
    wait: Wait = None,
    idempotency_key: IdempotencyKey = None,
) -> Accepted:
    """It first commits the volumes that the sandbox writes to, and fails if it cannot."""
    await inputs.read_body(request, wire.Request)
    options = DeleteOptions(commit=commit)
    return await _request(request, sandbox, "delete", options, wait, idempotency_key)


@delete("/sandboxes", opt=USE, status_code=202)
async def delete_sandboxes(
    request: HttpRequest,
    metadata: MetadataFilter = None,
    cursor: str | None = None,
    wait: Wait = None,
) -> Response[wire.Page[wire.Operation]]:
    """Deletes every sandbox that has all of this metadata, 10,000 to a page."""
    caller = caller_of(request)
    wanted = inputs.parse_metadata_filter(metadata)
    if not wanted:
        raise inputs.invalid("metadata", "give at least one key=value to say which to delete")
    await batch_requests.until_created(caller, wanted)
    deletes: list[wire.Operation] = []
    before, has_more = cursors.list_place(caller.store.region, cursor), True
    while has_more and (room := min(_DELETE_BATCH, MAX_DELETES - len(deletes))):
        batch = await sandboxes.search(
            caller.store, caller.tenant_id, limit=room, before=before, metadata=wanted
        )
        has_more = batch.has_more
        # At once, so that they commit in groups.
        deletes += await asyncio.gather(*(_delete(caller, found) for found in batch))
        before = (batch[-1].created_at, batch[-1].id) if batch else before
    if wait is not None:
        deadline = time.monotonic() + wait
        deletes = [
            await operations.get(caller, op.id, deadline - time.monotonic()) for op in deletes
        ]
    ended = wait is not None and all(operation.finished_at for operation in deletes)
    more = cursors.encode(caller.store.region, before) if has_more else None
    return Response(wire.Page(deletes, more), status_code=200 if ended else 202)


async def _delete(caller: Caller, sandbox: Sandbox) -> wire.Operation:
    command = sandbox_requests.command(caller, "delete", Options())
    return await operations.submit(caller, Intent(sandbox.id, command, loaded=sandbox), None)


def _shown(caller: Caller, operation: wire.Operation) -> wire.Operation:
    return operation if caller.may_see_inside else withholding.operation(operation)


async def _request(
    request: HttpRequest,
    reference: str,
    kind: wire.OperationKind,
    options: Options,
    wait_s: float | None,
    idempotency_key: str | None,
) -> Accepted:
    caller = caller_of(request)
    plan = partial(sandbox_requests.request, caller, reference, kind, options)
    claim = caller.claim(idempotency_key, kind, reference, options)
    return await submit_and_respond(caller, plan, wait_s, claim)


ROUTES = [
    list_operations,
    get_operation,
    cancel_operation,
    pause_sandbox,
    suspend_sandbox,
    wake_sandbox,
    take_snapshot,
    fork_sandbox,
    roll_back_sandbox,
    move_sandbox,
    resize_sandbox,
    delete_sandbox,
    delete_sandboxes,
]
