"""E2B's volumes. They are the tenant's native volumes, at the default size."""

from functools import partial

from litestar import delete, get, post

from sandlot_api.e2b import bodies, outcomes, tokens
from sandlot_api.e2b.bodies import Body, Json
from sandlot_api.http import inputs
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.http.scopes import READ, USE
from sandlot_api.usecases import volume_requests
from sandlot_shared.domain.events import Volume
from sandlot_shared.domain.volume.commands import Delete
from sandlot_shared.protocol import wire
from sandlot_shared.store.projections import volumes

_AT_ONCE = 1000


class Create(Body):
    name: str


@post("/volumes", opt=USE)
async def create(request: HttpRequest) -> Json:
    caller, body = caller_of(request), await bodies.read(request, Create)
    asked = inputs.validated(wire.CreateVolume, name=body.name)
    operation = await outcomes.run(caller, partial(volume_requests.create, caller, asked))
    return await _with_token(caller, operation.target_id)


@get("/volumes", opt=READ)
async def list_volumes(request: HttpRequest) -> list[Json]:
    """E2B's list has no pages."""
    caller, before = caller_of(request), None
    found: list[Json] = []
    while page := await volumes.search(
        caller.store, caller.tenant_id, limit=_AT_ONCE, before=before
    ):
        found += (_view(each.volume) for each in page)
        before = page[-1].created_at, page[-1].id
    return found


@get("/volumes/{volume:str}", opt=READ)
async def get_info(request: HttpRequest, volume: str) -> Json:
    return await _with_token(caller_of(request), volume)


@delete("/volumes/{volume:str}", opt=USE)
async def destroy(request: HttpRequest, volume: str) -> None:
    caller = caller_of(request)
    await outcomes.run(caller, partial(volume_requests.request, caller, volume, Delete))


async def _with_token(caller: Caller, reference: str) -> Json:
    """Clients need the field, so a key with only the scope `read` gets an empty token."""
    volume, token = (await volumes.resolve(caller.store, caller.tenant_id, reference)).volume, ""
    if caller.may_see_inside and caller.key_id:
        token = tokens.issue(caller.backend, "volume", tokens.Grant(volume.id, caller.key_id))
    return _view(volume) | {"token": token}


def _view(volume: Volume) -> Json:
    return {"volumeID": volume.id, "name": volume.name}


ROUTES = [create, list_volumes, get_info, destroy]
