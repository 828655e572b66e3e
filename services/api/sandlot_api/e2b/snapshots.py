"""Snapshots. One with a name is a version of the template of that name, as in E2B."""

from functools import partial
from typing import Annotated

from litestar import Response, get, post
from litestar.params import QueryParameter

from sandlot_api.e2b import bodies, names, outcomes, views
from sandlot_api.e2b.bodies import Body, Json, Limit, NextToken
from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.scopes import READ, USE
from sandlot_api.usecases import template_requests
from sandlot_shared.domain.events import SnapshotOptions
from sandlot_shared.protocol import wire
from sandlot_shared.store.projections import snapshots


class Take(Body):
    name: str | None = None
    memory: bool = True


@post("/sandboxes/{sandbox_id:str}/snapshots", opt=USE)
async def take(request: HttpRequest, sandbox_id: str) -> Json:
    caller, body = caller_of(request), await bodies.read(request, Take)
    sandbox = await views.find(caller, sandbox_id)
    if not body.name:
        options = SnapshotOptions(memory=body.memory)
        result = (await outcomes.request(caller, sandbox.id, "snapshot", options)).result or {}
        return {"snapshotID": result["snapshot_id"], "names": []}
    name, _, tag = names.reference(body.name, caller.store.region).partition(":")
    template_requests.check_name(name)
    tag = tag or wire.DEFAULT_TAG
    build = inputs.validated(wire.BuildTemplate, sandbox_id=sandbox.id, tags=[tag])
    plan = partial(template_requests.build, caller, name, build, memory=body.memory)
    result = (await outcomes.run(caller, plan)).result or {}
    return {"snapshotID": result["version"], "names": [f"{name}:{names.other_tag(tag)}"]}


@get("/snapshots", opt=READ)
async def list_snapshots(
    request: HttpRequest,
    sandbox_id: Annotated[str | None, QueryParameter(name="sandboxID")] = None,
    name: str | None = None,
    limit: Limit = 100,
    next_token: NextToken = None,
) -> Response[list[Json]]:
    caller = caller_of(request)
    region = caller.store.region
    found = await snapshots.search(
        caller.store,
        caller.tenant_id,
        limit=limit + 1,
        before=cursors.list_place(region, next_token),
        sandbox_id=sandbox_id,
        name=name and names.reference(name, region).partition(":")[0],
        with_versions=True,
    )
    page = cursors.page_of(region, found, limit)
    shown: list[Json] = [
        {"snapshotID": each.id, "names": [each.template] * (each.kind == "template")}
        for each in page.items
    ]
    return bodies.page(shown, page.next_cursor)


ROUTES = [take, list_snapshots]
