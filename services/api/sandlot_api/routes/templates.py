"""Templates."""

from functools import partial

from litestar import Response, delete, get, patch, post, put

from sandlot_api import cursors, inputs, inside, templating
from sandlot_api.caller import HttpRequest, caller_of
from sandlot_api.inputs import IdempotencyKey, Limit, Wait
from sandlot_api.openapi import takes
from sandlot_api.operations import Accepted, carry_out
from sandlot_shared import calls, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.store import sandboxes, templates


@post("/templates/{name:str}/builds", status_code=202, operation_class=takes(wire.BuildTemplate))
async def build_template(
    request: HttpRequest, name: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Makes a new version. The events of the operation's sandbox hold the log."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.BuildTemplate)
    templating.check_name(name)
    claim = caller.claim(idempotency_key, "build", name, body)
    return await carry_out(caller, partial(templating.plan_build, caller, name, body), wait, claim)


@put("/operations/{operation_id:str}/upload", status_code=204, operation_class=takes(bytes))
async def upload_for_build(request: HttpRequest, operation_id: str) -> None:
    """The tar archive that a build with `upload` waits for."""
    caller = caller_of(request)
    operation = await sandboxes.operation(caller.store, caller.tenant_id, operation_id)
    builder = await caller.sandbox(operation.sandbox_id)
    if not (builder.spec.recipe and builder.spec.recipe.upload):
        raise Refusal(Code.WRONG_STATE, f"{operation_id} is no build that takes an upload")
    await inside.upload(caller, builder.id, calls.UploadForBuild(), request.stream())


@get("/templates")
async def list_templates(
    request: HttpRequest, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.TemplateInfo]:
    """The tenant's own, by name."""
    caller = caller_of(request)
    after = cursors.name_place(caller.store.region, cursor)
    found = await templates.describe(caller.store, caller.tenant_id, after=after, limit=limit + 1)
    return cursors.page_by_name(caller.store.region, found, limit)


@get("/templates/{name:str}")
async def get_template(request: HttpRequest, name: str) -> wire.TemplateInfo:
    return await templating.describe(caller_of(request), name)


@patch("/templates/{reference:str}", operation_class=takes(wire.ChangeTemplate))
async def change_template(request: HttpRequest, reference: str) -> wire.TemplateInfo:
    """Moves `tag` to the version that `name`, `name:tag` or `name:version` means."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.ChangeTemplate)
    return await templating.change(caller, reference, body)


@delete("/templates/{reference:str}", status_code=200)
async def delete_template(
    request: HttpRequest, reference: str
) -> Response[wire.Page[wire.Operation]]:
    """With `name` every version, and with `name:tag` one. Sandboxes made from them carry on."""
    return Response(wire.Page(await templating.delete(caller_of(request), reference), None))


ROUTES = [
    *(build_template, upload_for_build, list_templates, get_template, change_template),
    delete_template,
]
