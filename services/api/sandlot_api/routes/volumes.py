"""Volumes."""

from functools import partial

from litestar import delete, get, post

from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, Limit, Wait
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import READ, USE
from sandlot_api.usecases import volume_requests
from sandlot_api.usecases.operations import Accepted, submit_and_respond
from sandlot_shared.domain.volume.commands import Commit, Delete
from sandlot_shared.domain.volume.state import describe_volume
from sandlot_shared.protocol import wire
from sandlot_shared.store.projections import volumes


@post("/volumes", opt=USE, status_code=202, operation_class=takes(wire.CreateVolume))
async def create_volume(
    request: HttpRequest, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """It is empty, or shares the bytes of the volume that it is made `from`."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.CreateVolume)
    claim = caller.claim(idempotency_key, "create_volume", body)
    plan = partial(volume_requests.create, caller, body)
    return await submit_and_respond(caller, plan, wait, claim)


@get("/volumes", opt=READ)
async def list_volumes(
    request: HttpRequest, name: str | None = None, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.VolumeInfo]:
    """Newest first."""
    caller = caller_of(request)
    store, region = caller.store, caller.store.region
    before = cursors.list_place(region, cursor)
    found = await volumes.search(store, caller.tenant_id, limit=limit + 1, before=before, name=name)
    return cursors.page_of(region, [describe_volume(each, region) for each in found], limit)


@get("/volumes/{volume:str}", opt=READ)
async def get_volume(request: HttpRequest, volume: str) -> wire.VolumeInfo:
    """`volume` is a name or an id, here and in every route."""
    caller = caller_of(request)
    found = await volumes.resolve(caller.store, caller.tenant_id, volume)
    return describe_volume(found, caller.store.region)


@post("/volumes/{volume:str}/commit", opt=USE, status_code=202)
async def commit_volume(
    request: HttpRequest, volume: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Stores what its writer has written, as the version that new readers get."""
    caller = caller_of(request)
    await inputs.read_body(request, wire.Request)
    claim = caller.claim(idempotency_key, "commit", volume)
    plan = partial(volume_requests.request, caller, volume, Commit)
    return await submit_and_respond(caller, plan, wait, claim)


@delete("/volumes/{volume:str}", opt=USE, status_code=202)
async def delete_volume(
    request: HttpRequest, volume: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Refused while it has a writer. Its readers, and volumes made from it, stay whole."""
    caller = caller_of(request)
    claim = caller.claim(idempotency_key, "delete_volume", volume)
    plan = partial(volume_requests.request, caller, volume, Delete)
    return await submit_and_respond(caller, plan, wait, claim)


ROUTES = [create_volume, list_volumes, get_volume, commit_volume, delete_volume]
