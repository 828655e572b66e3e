"""A sandbox as E2B's clients see it."""

from datetime import UTC, datetime, timedelta

from sandlot_api.e2b import network, tokens
from sandlot_api.e2b.bodies import Json
from sandlot_api.e2b.errors import E2bError
from sandlot_api.http.caller import Caller, HttpRequest, caller_of, ports_domain_for
from sandlot_api.usecases import withholding
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.store.state import token_holders

# The oldest version of E2B's agent with which the SDKs enable every call.
ENVD_VERSION = "0.6.4"
STATES = {"running": "running", "paused": "paused", "suspended": "paused"}


async def find(caller: Caller, sandbox_id: str, *, even_if_failed: bool = False) -> Sandbox:
    """Finds a sandbox by its full id. Names and id prefixes are not accepted."""
    if is_id(sandbox_id, Kind.SANDBOX):
        sandbox = await caller.sandbox(sandbox_id)
        if is_there(sandbox) or (even_if_failed and sandbox.state == "failed"):
            return sandbox
        if failure := sandbox.failure:
            why = failure.message
            if not caller.may_see_inside:
                why = withholding.message(failure.cause, why)
            raise E2bError(404, f"sandbox {sandbox_id} has failed: {why}")
    raise E2bError(404, f"there is no sandbox {sandbox_id}")


def is_there(sandbox: Sandbox) -> bool:
    """Whether E2B's clients should see the sandbox.

    One that is deleted at its deadline disappears at that moment, even if the delete has not run
    yet.
    """
    deadline = sandbox.timeout_at if sandbox.spec.timers.on_timeout == "delete" else None
    overdue = deadline is not None and deadline <= datetime.now(UTC)
    return sandbox.state in STATES and not (sandbox.ending or overdue)


def template_id(sandbox: Sandbox) -> str:
    return sandbox.spec.snapshot_id or sandbox.spec.template


def variables(sandbox: Sandbox) -> dict[str, str]:
    return {
        "E2B_SANDBOX": "true",
        "E2B_SANDBOX_ID": sandbox.id,
        "E2B_TEMPLATE_ID": template_id(sandbox),
    }


async def connections(request: HttpRequest, sandbox_ids: list[str], template: str) -> list[Json]:
    """How to reach each sandbox. A key with only the scope `read` gets no tokens."""
    caller, domain = caller_of(request), ports_domain_for(request)
    found = [_identity(each, template) | {"domain": domain} for each in sandbox_ids]
    if caller.may_see_inside and caller.key_id:
        await token_holders.add(caller.store, sandbox_ids, caller.key_id)
        for each in found:
            grant = tokens.Grant(each["sandboxID"], caller.key_id)
            each["envdAccessToken"] = tokens.issue(caller.backend, "access", grant)
            # Sent even if the ports are public, because the code interpreter sends no other token
            # to /contexts.
            each["trafficAccessToken"] = tokens.issue(caller.backend, "traffic", grant)
    return found


async def connection(request: HttpRequest, sandbox_id: str, template: str) -> Json:
    return (await connections(request, [sandbox_id], template))[0]


def listed(sandbox: Sandbox) -> Json:
    spec = sandbox.spec
    never = sandbox.created_at + timedelta(days=36500)
    end = sandbox.stopped_at if sandbox.state == "suspended" else sandbox.timeout_at
    return _identity(sandbox.id, template_id(sandbox)) | {
        "alias": spec.template,
        "startedAt": sandbox.created_at,
        "endAt": end or never,
        "cpuCount": spec.size.cpus,
        "memoryMB": spec.size.memory_mib,
        "diskSizeMB": spec.size.disk_mib,
        "state": STATES[sandbox.state],
        "metadata": spec.metadata,
        "volumeMounts": [{"name": each.name, "path": each.path} for each in spec.volumes],
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


async def detail(request: HttpRequest, sandbox: Sandbox) -> Json:
    timers = sandbox.spec.timers
    on_timeout = "pause" if timers.on_timeout == "suspend" else "kill"
    return {
        **await connection(request, sandbox.id, template_id(sandbox)),
        **listed(sandbox),
        "allowInternetAccess": sandbox.spec.network != wire.NO_NETWORK,
        "network": network.describe(sandbox.spec),
        "lifecycle": {"onTimeout": on_timeout, "autoResume": timers.auto_wake},
    }


def _identity(sandbox_id: str, template: str) -> Json:
    return {
        "sandboxID": sandbox_id,
        "templateID": template,
        "clientID": "sandlot",
        "envdVersion": ENVD_VERSION,
    }
