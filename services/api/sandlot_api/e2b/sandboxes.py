"""The routes for existing sandboxes."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal
from urllib.parse import unquote, unquote_plus

from litestar import Response, delete, get, post, put
from litestar.params import QueryParameter
from msgspec import Meta, field

from sandlot_api import sandbox_client
from sandlot_api.e2b import bodies, names, network, outcomes, views
from sandlot_api.e2b.bodies import Body, Json, Limit, NextToken
from sandlot_api.e2b.errors import E2bError, unsupported
from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.http.scopes import READ, USE
from sandlot_api.usecases import operations, policies, sandbox_requests, specs
from sandlot_shared.domain.events import NetworkOptions, SuspendOptions, WakeOptions
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import calls, wire
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.projections.sandboxes import SANDBOXES

DEFAULT_TIMEOUT_S = 300
Timeout = Annotated[float, Meta(ge=0, le=wire.MAX_SECONDS)]

# A query whose range ended this recently still gets the current sample.
_SAMPLE_PERIOD_S = 5


class Connect(Body):
    timeout: Timeout = DEFAULT_TIMEOUT_S
    memory: bool = True
    cpu_count: int | None = None
    memory_mb: int | None = field(default=None, name="memoryMB")


class SetTimeout(Body):
    timeout: Timeout


class Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False


def deadline_s(timeout: float) -> float:
    """E2B's timeout of zero means at once, but ours must be positive."""
    return max(timeout, 0.001)


@post(["/sandboxes/{sandbox_id:str}/connect", "/v2/sandboxes/{sandbox_id:str}/connect"], opt=USE)
async def connect(request: HttpRequest, sandbox_id: str) -> Response[Json]:
    caller, body = caller_of(request), await bodies.read(request, Connect)
    sandbox = await views.find(caller, sandbox_id)
    size = sandbox.spec.size
    if body.cpu_count not in (None, size.cpus) or body.memory_mb not in (None, size.memory_mib):
        raise unsupported("resizing on resume (cpuCount, memoryMB)")
    wakes = sandbox.state != "running" or any(e.kind == "suspend" for e in sandbox.operations)
    asked_until = datetime.now(UTC) + timedelta(seconds=body.timeout)
    if sandbox.spec.timers.timeout_s and (
        wakes or (sandbox.timeout_at or asked_until) < asked_until
    ):
        await _set_timeout(caller, sandbox, body.timeout)
    if wakes:
        options = WakeOptions(memory=body.memory)
        wake = await sandbox_requests.request(caller, sandbox.id, "wake", options)
        await outcomes.until_started(caller, await operations.submit(caller, wake, wire.MAX_WAIT_S))
    described = await views.connection(request, sandbox.id, views.template_id(sandbox))
    return Response(described, status_code=201 if wakes else 200)


@get("/sandboxes/{sandbox_id:str}", opt=READ)
async def get_info(request: HttpRequest, sandbox_id: str) -> Json:
    return await views.detail(request, await views.find(caller_of(request), sandbox_id))


@get("/v2/sandboxes", opt=READ)
async def list_sandboxes(
    request: HttpRequest,
    metadata: str = "",
    states: Annotated[list[str] | None, QueryParameter(name="state")] = None,
    order: Literal["asc", "desc"] = "desc",
    started_after: Annotated[datetime | None, QueryParameter(name="startedAfter")] = None,
    template: str | None = None,
    limit: Limit = 100,
    next_token: NextToken = None,
) -> Response[list[Json]]:
    caller, known = caller_of(request), set(views.STATES.values())
    region, wanted = caller.store.region, set(",".join(states or known).split(","))
    if wanted - known:
        raise inputs.invalid("state", "must be running or paused")
    await caller.backend.fence.after_first_polls()
    found = await sandboxes.search(
        caller.store,
        caller.tenant_id,
        limit=limit,
        before=cursors.list_place(region, next_token),
        states=[ours for ours, theirs in views.STATES.items() if theirs in wanted],
        metadata=_metadata_filter(metadata),
        template=template and names.reference(template, region).partition(":")[0],
        created_since=started_after,
        oldest_first=order == "asc",
    )
    page = cursors.page_of(region, found, limit, lambda e: views.is_there(e) and views.listed(e))
    return bodies.page(list(filter(None, page.items)), page.next_cursor)


@delete("/sandboxes/{sandbox_id:str}", opt=USE)
async def kill(request: HttpRequest, sandbox_id: str) -> None:
    caller = caller_of(request)
    sandbox = await views.find(caller, sandbox_id, even_if_failed=True)
    await outcomes.request(caller, sandbox.id, "delete")


@post("/sandboxes/{sandbox_id:str}/timeout", opt=USE, status_code=204)
async def set_timeout(request: HttpRequest, sandbox_id: str) -> None:
    caller, body = caller_of(request), await bodies.read(request, SetTimeout)
    await _set_timeout(caller, await views.find(caller, sandbox_id), body.timeout)


@post("/sandboxes/{sandbox_id:str}/pause", opt=USE, status_code=204)
async def pause(request: HttpRequest, sandbox_id: str) -> None:
    caller, body = caller_of(request), await bodies.read(request, Pause)
    sandbox = await views.find(caller, sandbox_id)
    if sandbox.state == "suspended" and not sandbox.operations:
        raise E2bError(409, f"sandbox {sandbox.id} is already paused")
    if sandbox.state == "paused" and not body.memory:
        # Our own refusal is a 409, which clients would take for success.
        raise E2bError(400, f"resume sandbox {sandbox.id} first, so that it can sync its files")
    if body.require_healthy_guest and sandbox.state == "running":
        await sandbox_client.collect_one(caller, sandbox.id, calls.GetMetrics(), calls.Usage)
    await outcomes.request(caller, sandbox.id, "suspend", SuspendOptions(memory=body.memory))


@put("/sandboxes/{sandbox_id:str}/network", opt=USE, status_code=204)
async def update_network(request: HttpRequest, sandbox_id: str) -> None:
    caller, body = caller_of(request), await bodies.read(request, network.EgressUpdate)
    sandbox = await views.find(caller, sandbox_id)
    policy = await network.policy_of(caller, body, body.allow_internet_access)
    options = NetworkOptions(network=await policies.checked(caller, policy))
    await outcomes.request(caller, sandbox.id, "network", options)


@get("/sandboxes/{sandbox_id:str}/metrics", opt=READ)
async def get_metrics(
    request: HttpRequest, sandbox_id: str, start: int = 0, end: int | None = None
) -> list[Json]:
    """Returns only the current sample. No history of metrics is kept."""
    caller, now = caller_of(request), datetime.now(UTC)
    sandbox = await views.find(caller, sandbox_id)
    is_past = end is not None and end + _SAMPLE_PERIOD_S < now.timestamp()
    if sandbox.state != "running" or is_past or start > now.timestamp():
        return []
    usage = (
        await sandbox_client.collect_one(caller, sandbox.id, calls.GetMetrics(), calls.Usage)
    ).metrics
    sample = {
        "timestamp": now,
        "timestampUnix": int(now.timestamp()),
        "cpuCount": sandbox.spec.size.cpus,
        "cpuUsedPct": usage.cpu_percent,
        "memUsed": usage.memory_used_bytes,
        "memCache": usage.memory_cached_bytes,
        "memTotal": usage.memory_total_bytes,
        "diskUsed": usage.disk_used_bytes,
        "diskTotal": usage.disk_total_bytes,
    }
    return [sample]


async def _set_timeout(caller: Caller, sandbox: Sandbox, timeout: float) -> None:
    update = specs.for_update(wire.UpdateSandbox(timeout_s=deadline_s(timeout)))
    await append(caller.store, SANDBOXES, sandbox.id, update, actor=caller.key_id, loaded=sandbox)


def _metadata_filter(text: str) -> dict[str, str]:
    """Clients encode each key and value twice, before the query's own encoding."""
    pairs = (each.partition("=") for each in text.split("&") if each)
    wanted = {unquote(unquote_plus(key)): unquote(unquote_plus(value)) for key, _, value in pairs}
    return inputs.validated(wire.UpdateSandbox, metadata=wanted).metadata or {}


ROUTES = [
    *(connect, get_info, list_sandboxes, kill, set_timeout, pause, update_network, get_metrics),
]
