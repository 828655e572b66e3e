"""Template builds. E2B's take several requests, so the earlier ones are staged until the last."""

import re
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

import msgspec
from litestar import get, post, put
from litestar.params import QueryParameter
from msgspec import field
from msgspec.structs import replace

from sandlot_api.e2b import bodies, contexts, interpreter, names, steps, tokens
from sandlot_api.e2b.bodies import Body, Json, Limit
from sandlot_api.e2b.errors import E2bError, unsupported
from sandlot_api.http import inputs
from sandlot_api.http.caller import Caller, HttpRequest, admit_caller, backend_of, caller_of
from sandlot_api.http.scopes import USE
from sandlot_api.regions import template_copies
from sandlot_api.usecases import operations, recipes, template_requests
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.events import BuildOutput, Snapshot
from sandlot_shared.domain.recipes import BuiltIn, Recipe
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Filter
from sandlot_shared.runtime.ids import Kind, is_id, new_id
from sandlot_shared.store.config import secrets
from sandlot_shared.store.log import history
from sandlot_shared.store.projections import operations as operation_store
from sandlot_shared.store.projections import snapshots
from sandlot_shared.store.state import staging

_THEIR_BASE = ("e2bdev/base", "e2bdev/base:latest")
_UPLOAD_LINK_S = 3600


class Begin(Body):
    name: str
    tags: list[str] | None = None
    cpu_count: int | None = None
    memory_mb: int | None = field(default=None, name="memoryMB")
    min_free_disk_mb: int | None = None


class Registry(Body):
    type: str
    username: str = "_json_key"
    password: str = ""
    service_account_json: str = ""


class Start(Body):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: Registry | None = None
    steps_: list[steps.TheirStep] = field(default_factory=list, name="steps")
    force: bool = False
    start_cmd: str | None = None
    ready_cmd: str | None = None


@post("/v3/templates", opt=USE, status_code=202)
async def begin(request: HttpRequest) -> Json:
    caller, body = caller_of(request), await bodies.read(request, Begin)
    name, _, tag = names.reference(body.name, caller.store.region).partition(":")
    template_requests.check_name(name)
    tags = [*([tag] if tag else []), *map(names.other_tag, body.tags or [])]
    asked = inputs.validated(
        wire.BuildTemplate,
        tags=list(dict.fromkeys(tags)) or None,
        cpus=body.cpu_count,
        memory_mib=body.memory_mb,
        disk_mib=(body.min_free_disk_mb and wire.DEFAULT_DISK_MIB + body.min_free_disk_mb) or None,
    )
    operation_id = new_id(Kind.OPERATION, caller.store.region)
    await staging.put(caller.store, caller.tenant_id, f"{name}/{operation_id}", _once(asked))
    return {
        "templateID": name,
        "buildID": names.build_id(operation_id),
        "names": [name],
        "aliases": [name],
        "tags": [names.other_tag(each) for each in asked.tags],
        "public": False,
    }


@get("/templates/{template:str}/files/{files_hash:str}", opt=USE, status_code=201)
async def get_upload_link(request: HttpRequest, template: str, files_hash: str) -> Json:
    caller = caller_of(request)
    if not re.fullmatch(r"\w{1,128}", files_hash, re.ASCII):
        raise inputs.invalid("the hash", "must be letters and digits")
    assert caller.key_id
    subject = f"{files_hash}.{int(time.time()) + _UPLOAD_LINK_S}"
    token = tokens.issue(caller.backend, "upload", tokens.Grant(subject, caller.key_id))
    is_present = await staging.find(caller.store, caller.tenant_id, files_hash) is not None
    origin = f"{request.scope['scheme']}://{request.headers.get('host', '')}"
    return {"present": is_present, "url": f"{origin}/templates/uploads/{token}"}


@put("/templates/uploads/{token:str}", opt=USE)
async def upload(request: HttpRequest, token: str) -> None:
    """Needs no API key, because the signed link authorizes the upload."""
    backend = backend_of(request)
    grant = tokens.verify(backend, "upload", token)
    files_hash, _, expires_at_s = (grant.subject if grant else "").partition(".")
    if not (grant and expires_at_s.isdigit() and int(expires_at_s) >= time.time()):
        raise E2bError(401, "this upload link is not valid, or has expired")
    admit_caller(request, await tokens.admission_of(backend, grant))
    tenant_id = caller_of(request).tenant_id
    check = partial(contexts.check_archive, backend.store)
    await staging.put(backend.store, tenant_id, files_hash, request.stream(), check)


@post("/v2/templates/{template:str}/builds/{build_id:str}", opt=USE, status_code=202)
async def start(request: HttpRequest, template: str, build_id: str) -> None:
    caller, body = caller_of(request), await bodies.read(request, Start)
    operation_id = names.id_of_build(Kind.OPERATION, build_id, caller.store.region)
    begun = await _staged(caller, f"{template}/{operation_id}", f"there is no build {build_id}")
    asked = inputs.decode(await anext(staging.read(caller.store, begun)), wire.BuildTemplate)
    image, parent = await _origin(caller, body)
    built_in = await _built_in(caller, body)
    translation = steps.translate(body.steps_, needs_account=image is not None)
    uploads = {
        number: await _staged(caller, files_hash, f"step {number} has had no upload")
        for number, files_hash in translation.uploads.items()
    }
    scripts = inputs.validated(
        wire.BuildTemplate, start=body.start_cmd or None, ready=body.ready_cmd or None
    )
    inherited = Recipe(start=parent.start, ready=parent.ready) if parent else Recipe()
    recipe = Recipe(
        image=image,
        built_in=built_in,
        upload="context" if uploads else None,
        steps=tuple(translation.steps),
        steps_user=steps.USER,
        steps_folder=steps.HOME,
        start=scripts.start or inherited.start,
        ready=scripts.ready or (None if scripts.start else inherited.ready),
        ready_timeout_s=600,
        use_cache=not (body.force or any(step.force for step in body.steps_)),
    )
    if registry := body.from_image_registry:
        recipe = await _with_login(caller, recipe, registry)
    network = (await caller.bounds()).narrow_network(wire.NetworkPolicy("public"))
    asked = replace(asked, image=image or built_in, args=translation.values, network=network)
    plan = partial(
        template_requests.build_recipe, caller, template, asked, recipe, parent, operation_id
    )
    operation = await operations.submit_once(caller, plan, None, caller.claim(operation_id, body))
    if uploads:
        contexts.send_later(caller, operation.id, contexts.merged(caller.store, uploads))


@get("/templates/{template:str}/builds/{build_id:str}/status", opt=USE)
async def get_status(
    request: HttpRequest,
    template: str,
    build_id: str,
    offset: Annotated[int, QueryParameter(name="logsOffset", ge=0, le=2**31)] = 0,
    limit: Limit = 100,
) -> Json:
    caller = caller_of(request)
    operation_id = names.id_of_build(Kind.OPERATION, build_id, caller.store.region)
    status: Json = {"templateID": template, "buildID": build_id, "logs": [], "logEntries": []}
    try:
        operation = await operation_store.load(caller.store, caller.tenant_id, operation_id)
    except RequestError:
        await _staged(caller, f"{template}/{operation_id}", f"there is no build {build_id}")
        return status | {"status": "waiting"}
    output = Filter(operation_id=operation.id, types=("build.output",))
    scan = await history.scan(caller.store, caller.tenant_id, output, limit=limit, skipped=offset)
    for recorded in map(history.decoded, scan.events):
        assert isinstance(recorded.event, BuildOutput)
        status["logs"].append(text := recorded.event.text.rstrip("\n"))
        status["logEntries"].append({"timestamp": recorded.at, "level": "info", "message": text})
    if error := operation.error:
        line = re.match(r"line (\d+): ", error.message)
        step = line[1] if line else "finalize" if error.message.startswith("starting") else "0"
        reason = {"message": error.message, "step": "base" if step == "0" else step}
        return status | {"status": "error", "reason": reason}
    return status | {"status": "ready" if operation.finished_at else "building"}


async def _built_in(caller: Caller, body: Start) -> BuiltIn:
    reference = names.reference(body.from_template or "", caller.store.region)
    return interpreter.BUILT_IN if await interpreter.means_built_in(caller, reference) else "base"


async def _origin(caller: Caller, body: Start) -> tuple[str | None, Snapshot | None]:
    """The image or the template version that the build starts from, unless that is built in."""
    if body.from_template:
        reference = names.reference(body.from_template, caller.store.region)
        is_interpreter = await interpreter.means_built_in(caller, reference)
        if is_interpreter or reference == wire.DEFAULT_TEMPLATE:
            return None, None
        if is_id(reference, Kind.SNAPSHOT):
            return None, await snapshots.resolve(caller.store, caller.tenant_id, reference)
        return None, await template_copies.snapshot_of(caller, reference)
    if body.from_image is None or body.from_image in _THEIR_BASE:
        return None, None
    return recipes.image_name("fromImage", body.from_image), None


async def _with_login(caller: Caller, recipe: Recipe, registry: Registry) -> Recipe:
    if registry.type not in ("registry", "gcp"):
        raise unsupported(f"a login to a registry of the type {registry.type}")
    recipes.check_login(recipe.image)
    key, password = (
        caller.backend.encryption_key,
        registry.password or registry.service_account_json,
    )
    secret = await secrets.put_transient(caller.store, key, caller.tenant_id, password)
    return replace(recipe, registry_user=registry.username, registry_secret=secret)


async def _staged(caller: Caller, key: str, otherwise: str) -> int:
    if (found := await staging.find(caller.store, caller.tenant_id, key)) is None:
        raise E2bError(404, otherwise)
    return found


async def _once(value: object) -> AsyncIterator[bytes]:
    yield msgspec.json.encode(value)


ROUTES = [begin, get_upload_link, start, get_status]
OPEN_ROUTES = [upload]
