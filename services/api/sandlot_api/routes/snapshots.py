"""Snapshots."""

from litestar import delete, get, post

from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, Limit, Wait
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import READ, USE
from sandlot_api.regions import copying
from sandlot_api.usecases import operations
from sandlot_api.usecases.operations import Accepted, Intent, submit_and_respond
from sandlot_shared.domain.snapshot.state import describe_snapshot
from sandlot_shared.protocol import wire
from sandlot_shared.store.projections import snapshots


@get("/snapshots", opt=READ)
async def list_snapshots(
    request: HttpRequest,
    sandbox_id: str | None = None,
    name: str | None = None,
    cursor: str | None = None,
    limit: Limit = 100,
) -> wire.Page[wire.SnapshotInfo]:
    """Newest first."""
    caller = caller_of(request)
    region = caller.store.region
    found = await snapshots.search(
        caller.store,
        caller.tenant_id,
        limit=limit + 1,
        before=cursors.list_place(region, cursor),
        sandbox_id=(await caller.sandbox(sandbox_id)).id if sandbox_id is not None else None,
        name=name,
    )
    return cursors.page_of(region, found, limit)


@get("/snapshots/{snapshot:str}", opt=READ)
async def get_snapshot(request: HttpRequest, snapshot: str) -> wire.SnapshotInfo:
    """`snapshot` is an id, a name or a unique id prefix, here and in every `snapshot_id`."""
    caller = caller_of(request)
    return describe_snapshot(await snapshots.resolve(caller.store, caller.tenant_id, snapshot))


@delete("/snapshots/{snapshot:str}", opt=USE, status_code=202)
async def delete_snapshot(
    request: HttpRequest, snapshot: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Sandboxes that were made from it stay whole."""
    caller = caller_of(request)

    async def plan() -> Intent:
        found = await snapshots.resolve(caller.store, caller.tenant_id, snapshot)
        return operations.delete_snapshot(caller, found.id)

    claim = caller.claim(idempotency_key, "delete_snapshot", snapshot)
    return await submit_and_respond(caller, plan, wait, claim)


@post(
    "/snapshots/{snapshot:str}/copy",
    opt=USE,
    status_code=202,
    operation_class=takes(wire.CopySnapshot),
)
async def copy_snapshot(
    request: HttpRequest, snapshot: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """To another region, where the result's `snapshot_id` is a snapshot of its own."""
    body = await inputs.read_body(request, wire.CopySnapshot)
    operation = await copying.offer(caller_of(request), snapshot, body, wait, idempotency_key)
    return operations.accepted(operation, wait)


ROUTES = [list_snapshots, get_snapshot, delete_snapshot, copy_snapshot]
