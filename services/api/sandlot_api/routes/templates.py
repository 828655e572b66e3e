"""Templates. A build is a sandbox of its own, which runs the recipe, is captured and is deleted."""

from contextlib import aclosing, suppress
from functools import partial

import msgspec
from litestar import Response, delete, get, patch, post, put

from sandlot_api import cursors, inputs, inside, operations, policies, recipes, specs
from sandlot_api.caller import Caller, HttpRequest, caller_of
from sandlot_api.inputs import IdempotencyKey, Limit, Wait
from sandlot_api.openapi import takes
from sandlot_api.operations import Accepted, Intent, carry_out
from sandlot_shared import calls, telemetry, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import Options, Spec, Timers
from sandlot_shared.ids import Kind, new_id
from sandlot_shared.lifecycle import commands
from sandlot_shared.placement import never_fits
from sandlot_shared.sizes import Size
from sandlot_shared.store import sandboxes, streams, templates, variables, workers

_OF_A_CAPTURE = ("sandbox_id", "tags", "pool_size")


@post("/templates/{name:str}/builds", status_code=202, operation_class=takes(wire.BuildTemplate))
async def build_template(
    request: HttpRequest, name: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Makes a new version. The events of the operation's sandbox hold the log."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.BuildTemplate)
    inputs.check_name("name", name)
    if name == wire.DEFAULT_TEMPLATE:
        raise inputs.invalid("name", f"{name} is built in")
    claim = caller.claim(idempotency_key, "build", name, body)
    return await carry_out(caller, partial(_plan_build, caller, name, body), wait, claim)


@put("/operations/{operation_id:str}/upload", status_code=204, operation_class=takes(bytes))
async def upload_for_build(request: HttpRequest, operation_id: str) -> None:
    """The tar archive that a build with `upload` waits for."""
    caller = caller_of(request)
    operation = await sandboxes.operation(caller.store, caller.tenant_id, operation_id)
    builder = await caller.sandbox(operation.sandbox_id)
    if not (builder.spec.recipe and builder.spec.recipe.upload):
        raise Refusal(Code.WRONG_STATE, f"{operation_id} is no build that takes an upload")
    answers = await inside.call(caller, builder.id, calls.UploadForBuild(), request.stream())
    async with aclosing(answers):
        await anext(answers)


@get("/templates")
async def list_templates(
    request: HttpRequest, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.TemplateInfo]:
    """The tenant's own, by name."""
    caller = caller_of(request)
    after = cursors.name_place(caller.store.region, cursor)
    found = await templates.describe(caller.store, caller.tenant_id, after=after, limit=limit + 1)
    more = cursors.encode(caller.store.region, found[limit - 1].name) if found[limit:] else None
    return wire.Page(found[:limit], more)


@get("/templates/{name:str}")
async def get_template(request: HttpRequest, name: str) -> wire.TemplateInfo:
    return await _describe(caller_of(request), name)


@patch("/templates/{reference:str}", operation_class=takes(wire.ChangeTemplate))
async def change_template(request: HttpRequest, reference: str) -> wire.TemplateInfo:
    """Moves `tag` to the version that `name`, `name:tag` or `name:version` means."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.ChangeTemplate)
    holder, version = await templates.resolve(caller.store, caller.tenant_id, reference)
    info = await _describe(caller, reference.partition(":")[0])
    is_latest = any(
        each.id == version.id and wire.DEFAULT_TAG in each.tags for each in info.versions
    )
    if body.pool_size is not None and not (is_latest or body.tag == wire.DEFAULT_TAG):
        raise inputs.invalid("pool_size", f"only the version tagged {wire.DEFAULT_TAG} has a pool")
    # The pool is the template's, so it goes wherever that tag goes.
    pool_size = info.pool_size if body.pool_size is None else body.pool_size
    change = commands.ChangeTemplate(version.id, body.tag, pool_size)
    await streams.execute(caller.store, holder.id, change, loaded=holder)
    return await _describe(caller, info.name)


@delete("/templates/{reference:str}", status_code=200)
async def delete_template(
    request: HttpRequest, reference: str
) -> Response[wire.Page[wire.Operation]]:
    """With `name` every version, and with `name:tag` one. Sandboxes made from them carry on."""
    caller = caller_of(request)
    name, one, _ = reference.partition(":")
    versions = [] if one else (await _describe(caller, name)).versions
    deletes = []
    for each in [f"{name}:{version.id}" for version in versions[::-1]] or [reference]:
        holder, version = await templates.resolve(caller.store, caller.tenant_id, each)
        command = operations.command(caller, "delete_snapshot", Options(snapshot_id=version.id))
        deletes.append(await operations.submit(caller, Intent(holder.id, command), None))
    return Response(wire.Page(deletes, None))


async def _describe(caller: Caller, name: str) -> wire.TemplateInfo:
    if found := await templates.describe(caller.store, caller.tenant_id, name=name):
        return found[0]
    raise Refusal(Code.NOT_FOUND, f"there is no template {name}")


async def _plan_build(caller: Caller, name: str, body: wire.BuildTemplate) -> Intent:
    sources = (body.dockerfile, body.image, body.sandbox_id, body.upload == "image" or None)
    if sum(each is not None for each in sources) != 1:
        raise inputs.invalid("dockerfile, image, sandbox_id", "give one, or the upload `image`")
    pool_size = body.pool_size
    with suppress(Refusal):
        pool_size = (await _describe(caller, name)).pool_size if pool_size is None else pool_size
    options = Options(
        reason="build", template=name, tags=tuple(body.tags), pool_size=pool_size or 0
    )
    capture = operations.command(caller, "snapshot", options)
    if body.sandbox_id:
        if others := [key for key in msgspec.to_builtins(body) if key not in _OF_A_CAPTURE]:
            raise inputs.invalid(others[0], "does not go with sandbox_id")
        return Intent((await caller.sandbox(body.sandbox_id)).id, capture)

    inputs.check_env(body.args, "args")
    spec = Spec(
        template=name,
        size=Size(**specs.given_size(body)),
        env_names=tuple(body.args),
        network=await policies.checked(caller, body.network),
        queue_timeout_s=body.timeout_s,
        timers=Timers(idle_timeout_s=None),
        recipe=await recipes.for_build(caller, body),
        is_builder=True,
    )
    if reason := never_fits(spec, await workers.list_workers(caller.store)):
        raise Refusal(Code.UNSATISFIABLE, reason)
    builder_id, create_id = (
        new_id(kind, caller.store.region) for kind in (Kind.SANDBOX, Kind.OPERATION)
    )
    create = commands.Create(
        builder_id, caller.tenant_id, spec, create_id, telemetry.traceparent(), then=capture
    )
    key = caller.backend.encryption_key
    save_args = partial(variables.save_env, key=key, holder=builder_id, env=body.args)
    return Intent(builder_id, create, [save_args] if body.args else [])


ROUTES = [
    *(build_template, upload_for_build, list_templates, get_template, change_template),
    delete_template,
]
