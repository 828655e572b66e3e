"""Snapshots."""

from litestar import delete, get, post

from sandlot_api import cursors, inputs, operations
from sandlot_api.caller import HttpRequest, caller_of
from sandlot_api.inputs import IdempotencyKey, Limit, Wait
from sandlot_api.openapi import takes
from sandlot_api.operations import Accepted, Intent, carry_out
from sandlot_api.regions import copying
from sandlot_shared import wire
from sandlot_shared.events import Options
from sandlot_shared.lifecycle.views import describe_snapshot
from sandlot_shared.store import snapshots


@get("/snapshots")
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


@get("/snapshots/{snapshot:str}")
async def get_snapshot(request: HttpRequest, snapshot: str) -> wire.SnapshotInfo:
    """`snapshot` is an id, a name or a unique id prefix, here and in every `snapshot_id`."""
    caller = caller_of(request)
    return describe_snapshot(*await snapshots.resolve(caller.store, caller.tenant_id, snapshot))


@delete("/snapshots/{snapshot:str}", status_code=202)
async def delete_snapshot(
    request: HttpRequest, snapshot: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Sandboxes that were made from it stay whole."""
    caller = caller_of(request)

    async def plan() -> Intent:
        holder, found = await snapshots.resolve(caller.store, caller.tenant_id, snapshot)
        options = Options(snapshot_id=found.id)
        return Intent(holder.id, operations.command(caller, "delete_snapshot", options))

    claim = caller.claim(idempotency_key, "delete_snapshot", snapshot)
    return await carry_out(caller, plan, wait, claim)


@post("/snapshots/{snapshot:str}/copy", status_code=202, operation_class=takes(wire.CopySnapshot))
async def copy_snapshot(
    request: HttpRequest, snapshot: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """To another region, where the result's `snapshot_id` is a snapshot of its own."""
    body = await inputs.read_body(request, wire.CopySnapshot)
    operation = await copying.offer(caller_of(request), snapshot, body, wait, idempotency_key)
    return operations.accepted(operation, wait)


ROUTES = [list_snapshots, get_snapshot, delete_snapshot, copy_snapshot]
