"""Templates, their tags and their lists of builds. A template's E2B id is its name."""

from typing import Annotated

from litestar import Response, delete, get, post
from msgspec import Meta

from sandlot_api.e2b import bodies, interpreter, names
from sandlot_api.e2b.bodies import Body, Json, Limit, NextToken
from sandlot_api.e2b.errors import E2bError
from sandlot_api.e2b.views import ENVD_VERSION
from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.http.scopes import READ, USE
from sandlot_api.usecases import operations, template_requests
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.store.projections import snapshots, templates

_MAX_UNPAGED = 10_000
Tags = Annotated[list[str], Meta(max_length=wire.MAX_TAGS)]


class Assign(Body):
    target: str
    tags: Tags


class Remove(Body):
    name: str
    tags: Tags


@get("/templates/aliases/{alias:str}", opt=READ)
async def find_alias(request: HttpRequest, alias: str) -> Json:
    caller = caller_of(request)
    reference = names.reference(alias, caller.store.region)
    is_built_in = reference in (wire.DEFAULT_TEMPLATE, interpreter.TEMPLATE)
    if ":" in reference:
        await template_requests.find(caller, reference)
    elif not is_built_in:
        await template_requests.describe(caller, reference)
    return {"templateID": reference.partition(":")[0], "public": is_built_in}


@post("/templates/tags", opt=USE)
async def assign_tags(request: HttpRequest) -> Json:
    caller, body = caller_of(request), await bodies.read(request, Assign)
    reference = names.reference(body.target, caller.store.region)
    version = await template_requests.find(caller, reference)
    changes = [inputs.validated(wire.ChangeTemplate, tag=names.other_tag(tag)) for tag in body.tags]
    for change in changes:
        await template_requests.change(caller, f"{version.template}:{version.id}", change)
    return {"buildID": names.build_id(version.id), "tags": body.tags}


@delete("/templates/tags", opt=USE)
async def remove_tags(request: HttpRequest) -> None:
    caller, body = caller_of(request), await bodies.read(request, Remove)
    name = (await _describe(caller, body.name)).name
    for tag in body.tags:
        await template_requests.untag(caller, name, names.other_tag(tag))


@get("/templates/{template:str}/tags", opt=READ)
async def list_tags(request: HttpRequest, template: str) -> list[Json]:
    return [
        {"tag": names.other_tag(tag), "buildID": names.build_id(v.id), "createdAt": v.created_at}
        for v in (await _describe(caller_of(request), template)).versions
        for tag in v.tags
    ]


@get("/v2/templates/{template:str}", opt=READ)
async def get_info(request: HttpRequest, template: str) -> Json:
    return _view(await _describe(caller_of(request), template))


@get("/v2/templates", opt=READ)
async def list_templates(
    request: HttpRequest, limit: Limit = 100, next_token: NextToken = None
) -> Response[list[Json]]:
    caller = caller_of(request)
    after = cursors.name_place(caller.store.region, next_token)
    found = await templates.describe(caller.store, caller.tenant_id, after=after, limit=limit + 1)
    page = cursors.page_by_name(caller.store.region, found, limit, _view)
    return bodies.page(page.items, page.next_cursor)


@get("/templates", opt=READ)
async def list_all_templates(request: HttpRequest) -> list[Json]:
    """The older route, which E2B's CLI calls. It has no pages."""
    caller, shown = caller_of(request), list[Json]()
    while found := await templates.describe(
        caller.store, caller.tenant_id, after=shown[-1]["templateID"] if shown else "", limit=100
    ):
        shown += map(_view, found)
        if len(shown) > _MAX_UNPAGED:
            raise E2bError(400, f"there are over {_MAX_UNPAGED} templates; use GET /v2/templates")
    return shown


@get("/templates/{template:str}/builds", opt=READ)
async def list_builds(
    request: HttpRequest,
    template: str,
    statuses: list[str] | None = None,
    tags: list[str] | None = None,
    limit: Limit = 100,
    next_token: NextToken = None,
) -> Response[list[Json]]:
    """Lists only the builds that have succeeded, since only they leave a version."""
    caller = caller_of(request)
    builds = [_build(each) for each in (await _describe(caller, template)).versions]
    if statuses and "ready" not in ",".join(statuses).split(","):
        builds = []
    if tags:
        builds = [each for each in builds if set(each["tags"]) & set(",".join(tags).split(","))]
    start = cursors.number(caller.store.region, next_token) or 0
    more = cursors.encode(caller.store.region, start + limit) if builds[start + limit :] else None
    return bodies.page(builds[start : start + limit], more)


@delete("/templates/{template:str}", opt=USE)
async def delete_template(request: HttpRequest, template: str) -> None:
    """Deletes a template, or a snapshot, for which E2B has the same route."""
    caller = caller_of(request)
    if is_id(reference := names.reference(template, caller.store.region), Kind.SNAPSHOT):
        found = await snapshots.resolve(caller.store, caller.tenant_id, reference)
        await operations.submit(caller, operations.delete_snapshot(caller, found.id), None)
    else:
        await template_requests.delete(caller, reference)


async def _describe(caller: Caller, template: str) -> wire.TemplateInfo:
    reference = names.reference(template, caller.store.region)
    return await template_requests.describe(caller, reference.partition(":")[0])


def _view(info: wire.TemplateInfo) -> Json:
    default = next((each for each in info.versions if wire.DEFAULT_TAG in each.tags), None)
    return {
        **_build(default or info.versions[0]),
        **({"defaultBuild": _build(default)} if default else {}),
        "templateID": info.name,
        "names": [info.name],
        "aliases": [info.name],
        "public": False,
        "isDefault": False,
        "createdAt": info.versions[-1].created_at,
        "updatedAt": info.versions[0].created_at,
        "createdBy": None,
        # Not counted, but the clients require them.
        "lastSpawnedAt": None,
        "spawnCount": 0,
        "buildCount": len(info.versions),
        "buildStatus": "ready",
    }


def _build(version: wire.TemplateVersion) -> Json:
    return {
        "buildID": names.build_id(version.id),
        "status": "ready",
        **dict.fromkeys(("createdAt", "updatedAt", "finishedAt"), version.created_at),
        "cpuCount": version.cpus,
        "memoryMB": version.memory_mib,
        "diskSizeMB": version.disk_mib,
        "envdVersion": ENVD_VERSION,
        "tags": [names.other_tag(tag) for tag in version.tags],
    }


ROUTES = [
    *(find_alias, assign_tags, remove_tags, list_tags, get_info, list_templates, list_builds),
    *(list_all_templates, delete_template),
]
