"""Templates."""

from functools import partial

from litestar import Response, delete, get, patch, post, put

from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, Limit, Wait
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import READ, USE
from sandlot_api.routes.built_in_templates import list_built_in_templates
from sandlot_api.sandbox_client import build_uploads
from sandlot_api.usecases import template_requests
from sandlot_api.usecases.operations import Accepted, submit_and_respond
from sandlot_shared.protocol import wire
from sandlot_shared.store.projections import templates


@post(
    "/templates/{name:str}/builds",
    opt=USE,
    status_code=202,
    operation_class=takes(wire.BuildTemplate),
)
async def build_template(
    request: HttpRequest, name: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Makes a new version. The log is the operation's `build.output` events."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.BuildTemplate)
    template_requests.check_name(name)
    claim = caller.claim(idempotency_key, "build", name, body)
    return await submit_and_respond(
        caller, partial(template_requests.build, caller, name, body), wait, claim
    )


@put(
    "/operations/{operation_id:str}/upload", opt=USE, status_code=204, operation_class=takes(bytes)
)
async def upload_for_build(request: HttpRequest, operation_id: str) -> None:
    """The tar archive that a build with `upload` waits for."""
    caller = caller_of(request)
    # It waits for as long as the build is queued.
    caller.request.cancel_on_hangup()
    await build_uploads.upload(caller, operation_id, request.stream())


@get("/templates", opt=READ)
async def list_templates(
    request: HttpRequest, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.TemplateInfo]:
    """The tenant's own, by name."""
    caller = caller_of(request)
    after = cursors.name_place(caller.store.region, cursor)
    found = await templates.describe(caller.store, caller.tenant_id, after=after, limit=limit + 1)
    return cursors.page_by_name(caller.store.region, found, limit)


@get("/templates/{name:str}", opt=READ)
async def get_template(request: HttpRequest, name: str) -> wire.TemplateInfo:
    return await template_requests.describe(caller_of(request), name)


@patch("/templates/{reference:str}", opt=USE, operation_class=takes(wire.ChangeTemplate))
async def change_template(request: HttpRequest, reference: str) -> wire.TemplateInfo:
    """Moves `tag` to the version that `name`, `name:tag` or `name:version` means."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.ChangeTemplate)
    return await template_requests.change(caller, reference, body)


@delete("/templates/{reference:str}", opt=USE, status_code=200)
async def delete_template(
    request: HttpRequest, reference: str
) -> Response[wire.Page[wire.Operation]]:
    """With `name` every version, and with `name:tag` one. Sandboxes made from them carry on."""
    return Response(wire.Page(await template_requests.delete(caller_of(request), reference), None))


ROUTES = [
    *(build_template, upload_for_build, list_templates, get_template, change_template),
    *(delete_template, list_built_in_templates),
]
