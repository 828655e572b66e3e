"""The routes that create and fork sandboxes."""

import dataclasses
from functools import partial
from typing import Annotated

from litestar import post
from msgspec import Meta, field
from msgspec.structs import replace

from sandlot_api.e2b import bodies, interpreter, names, network, outcomes, views
from sandlot_api.e2b.bodies import Body, Json
from sandlot_api.e2b.errors import E2bError, no_room, unsupported
from sandlot_api.e2b.sandboxes import DEFAULT_TIMEOUT_S, Timeout, deadline_s
from sandlot_api.http import inputs
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey
from sandlot_api.http.open_requests import ClientGone, OpenRequest
from sandlot_api.http.scopes import USE
from sandlot_api.regions import creates
from sandlot_api.usecases import operations, sandbox_requests
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain.built_ins import built_in_name
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import Options
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.store.projections import templates

# Shorter than the minute for which E2B's clients wait.
_QUEUE_TIMEOUT_S = 40
_FIRST_BOOT_WAIT_S = 45
# Long enough for the worker to begin the template's build.
_UNPREPARED_WAIT_S = 5
_RETRY_AFTER_S = 20


class AutoResume(Body):
    enabled: bool = False


class VolumeMount(Body):
    name: str
    path: str


class Create(Body):
    template_id: str = field(name="templateID")
    timeout: Timeout = DEFAULT_TIMEOUT_S
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    network_: network.Network | None = field(default=None, name="network")
    cpu_count: int | None = None
    memory_mb: int | None = field(default=None, name="memoryMB")
    volume_mounts: list[VolumeMount] | None = None
    secure: bool | None = None
    """Ignored: every sandbox has an access token."""
    mcp: object = None


class Fork(Body):
    timeout: Timeout = DEFAULT_TIMEOUT_S
    count: Annotated[int, Meta(ge=1, le=wire.MAX_FORKS)] = 1


@post(["/sandboxes", "/v2/sandboxes"], opt=USE)
async def create(request: HttpRequest, idempotency_key: IdempotencyKey = None) -> Json:
    caller, body = caller_of(request), await bodies.read(request, Create)
    claim = caller.claim(idempotency_key, "create", body)
    reference = names.reference(body.template_id, caller.store.region)
    is_interpreter = await interpreter.means_built_in(caller, reference)
    template = interpreter.BUILT_IN_ALIAS if is_interpreter else reference
    wait_s, why_slow = await _patience(caller, template)
    intents: list[Intent] = []

    async def plan() -> Intent:
        intents.append(await _plan(caller, body, template))
        return intents[-1]

    try:
        operation = await creates.submit(request, body, plan, wait_s, claim)
    except ClientGone:
        # With an idempotency key, keep the sandbox, because the client's retry will get it.
        if intents and not claim:
            await _discard(caller, intents[-1].target_id)
        raise
    if operation.finished_at is None:
        # The worker goes on preparing the template.
        if not claim:
            await _discard(caller, operation.target_id)
        if operation.state == "queued":
            raise no_room("the sandbox is still waiting for capacity or quota")
        raise E2bError(503, why_slow, retry_after_s=_RETRY_AFTER_S)
    if operation.error:
        await _discard(caller, operation.target_id)
    await outcomes.until_started(caller, operation)
    return await views.connection(request, operation.target_id, reference.partition(":")[0])


@post("/sandboxes/{sandbox_id:str}/fork", opt=USE)
async def fork(request: HttpRequest, sandbox_id: str) -> list[Json]:
    body = await bodies.read(request, Fork)
    # This caller is not tied to the connection, so failed children are deleted even after a hangup.
    # The fork's own timeout bounds the wait.
    caller = dataclasses.replace(caller_of(request), request=OpenRequest())
    parent = await views.find(caller, sandbox_id)
    asked = wire.ForkSandbox(
        count=body.count, timeout_s=deadline_s(body.timeout), queue_timeout_s=_QUEUE_TIMEOUT_S
    )
    operation = await outcomes.run(caller, partial(sandbox_requests.fork, caller, parent.id, asked))
    assert operation.result is not None
    children, template = operation.result["sandbox_ids"], views.template_id(parent)
    results: list[Json] = [
        {"sandbox": each} for each in await views.connections(request, children, template)
    ]
    for error in operation.result["errors"]:
        await _discard(caller, error["sandbox_id"])
        why = await outcomes.start_error(caller, parent.id, error["code"], error["message"])
        results.append({"error": why.body})
    return results


async def _patience(caller: Caller, template: str) -> tuple[float, str]:
    """How long to wait for a create, and what to say then. A built-in template's first is slow."""
    name = built_in_name(template)
    is_slow = name not in (None, wire.DEFAULT_TEMPLATE)
    if not is_slow or await templates.is_in_use(caller.store, caller.tenant_id, template):
        return wire.MAX_WAIT_S, "the sandbox is still starting"
    if name in await caller.backend.worker_cache.prepared_templates():
        return _FIRST_BOOT_WAIT_S, f"the template {name} is booting for its first use; try again"
    return _UNPREPARED_WAIT_S, (
        f"the template {name} is being built for its first use; try again in a few minutes. "
        f"`sandlot template prepare {name}` on a worker builds it beforehand, with progress"
    )


async def _plan(caller: Caller, body: Create, reference: str) -> Intent:
    net = body.network_ or network.Network()
    if body.mcp is not None or reference == "mcp-gateway":
        raise unsupported("the option mcp")
    auto_wake = bool(body.auto_resume and body.auto_resume.enabled)
    if auto_wake and body.auto_pause_memory is False:
        raise inputs.invalid("autoResume", "does not go with a pause without memory")
    if net.expose_localhost_ports is False:
        raise unsupported("hiding loopback ports (network.exposeLocalhostPorts)")
    ports = () if net.allow_public_traffic is False else (wire.EVERY_PORT,)
    asked = inputs.validated(
        wire.CreateSandbox,
        **{"snapshot_id" if is_id(reference, Kind.SNAPSHOT) else "template": reference},
        cpus=body.cpu_count,
        memory_mib=body.memory_mb,
        volumes=body.volume_mounts,
        env=body.env_vars,
        metadata=body.metadata,
        timeout_s=deadline_s(body.timeout),
        on_timeout="suspend" if body.auto_pause else "delete",
        timeout_keeps_memory=body.auto_pause_memory is not False,
        auto_wake=auto_wake,
        network=await network.policy_of(caller, net, body.allow_internet_access),
        public_ports=(await caller.bounds()).narrow_ports(ports),
        port_host=net.mask_request_host.replace("${PORT}", "{port}")
        if net.mask_request_host
        else None,
        queue_timeout_s=_QUEUE_TIMEOUT_S,
    )
    try:
        asked = replace(asked, idle_timeout_s=None)
        return await sandbox_requests.create(caller, asked, starts_entrypoint=False)
    except RequestError as refusal:
        if refusal.code == Code.UNSATISFIABLE and refusal.message.startswith("template: "):
            raise E2bError(404, refusal.message) from None
        raise


async def _discard(caller: Caller, sandbox_id: str) -> None:
    """Deletes a sandbox whose id the client never learns, and so could not delete itself."""
    await operations.submit(
        caller, await sandbox_requests.request(caller, sandbox_id, "delete", Options()), 0
    )


ROUTES = [create, fork]
