"""E2B's secrets. They are the tenant's native secrets, and an id is the name with a prefix."""

from litestar import Response, delete, get, post

from sandlot_api.e2b import bodies
from sandlot_api.e2b.bodies import Body, Json, Limit, NextToken
from sandlot_api.e2b.errors import E2bError
from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.http.scopes import MANAGE
from sandlot_api.usecases import policies
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import secrets

_PREFIX = "sec_"


class Update(Body):
    value: str
    metadata: dict[str, str] | None = None


class Create(Update, kw_only=True):
    name: str


@post("/secrets", opt=MANAGE)
async def create(request: HttpRequest) -> Json:
    body = await bodies.read(request, Create)
    if (name := body.name.lower()).startswith(_PREFIX):
        raise inputs.invalid("name", f"cannot begin with {_PREFIX}, as ids do")
    caller = caller_of(request)
    return _view(await policies.put_secret(caller, name, _native(body), only_if_new=True))


@post("/secrets/{secret:str}", opt=MANAGE, status_code=200)
async def update(request: HttpRequest, secret: str) -> Json:
    caller, body = caller_of(request), await bodies.read(request, Update)
    name = (await _find(caller, secret)).name
    return _view(await policies.put_secret(caller, name, _native(body)))


@get("/secrets", opt=MANAGE)
async def list_secrets(
    request: HttpRequest, limit: Limit = 100, next_token: NextToken = None
) -> Response[list[Json]]:
    caller = caller_of(request)
    after = cursors.name_place(caller.store.region, next_token)
    found = await secrets.describe(caller.store, caller.tenant_id, after, limit)
    page = cursors.page_by_name(caller.store.region, found, limit, _view)
    return bodies.page(page.items, page.next_cursor)


@get("/secrets/{secret:str}", opt=MANAGE)
async def get_info(request: HttpRequest, secret: str) -> Json:
    return _view(await _find(caller_of(request), secret))


@delete("/secrets/{secret:str}", opt=MANAGE)
async def destroy(request: HttpRequest, secret: str) -> None:
    caller = caller_of(request)
    found = await _find(caller, secret)
    await secrets.erase(caller.store, caller.tenant_id, found.name, caller.key_id)
    await caller.backend.config_sync.announce(caller.tenant_id)


async def _find(caller: Caller, reference: str) -> wire.SecretInfo:
    names = [reference.lower(), *[reference.removeprefix(_PREFIX)] * reference.startswith(_PREFIX)]
    if found := await secrets.find(caller.store, caller.tenant_id, names):
        return found
    raise E2bError(404, f"there is no secret {reference}")


def _native(body: Update) -> wire.PutSecret:
    return inputs.validated(wire.PutSecret, value=body.value, metadata=body.metadata)


def _view(info: wire.SecretInfo) -> Json:
    return {
        "secretID": _PREFIX + info.name,
        "name": info.name,
        "currentVersion": info.version,
        "metadata": info.metadata,
        "createdAt": info.created_at,
        "updatedAt": info.updated_at,
        "randomizedPlaceholder": False,
    }


ROUTES = [create, update, list_secrets, get_info, destroy]
