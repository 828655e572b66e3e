"""A sandbox as E2B's clients see it."""

from datetime import UTC, datetime, timedelta

from sandlot_api.caller import Caller, HttpRequest, backend_of, ports_domain_for
from sandlot_api.e2b import network, tokens
from sandlot_api.e2b.bodies import Json
from sandlot_api.e2b.errors import E2bError
from sandlot_shared import wire
from sandlot_shared.ids import Kind, is_id
from sandlot_shared.lifecycle import Sandbox

# The first that unlocks every call of the SDKs.
ENVD_VERSION = "0.6.4"
STATES = {"running": "running", "paused": "paused", "suspended": "paused"}


async def find(caller: Caller, sandbox_id: str, *, even_if_failed: bool = False) -> Sandbox:
    """By its whole id alone."""
    if is_id(sandbox_id, Kind.SANDBOX):
        sandbox = await caller.sandbox(sandbox_id)
        if is_there(sandbox) or (even_if_failed and sandbox.state == "failed"):
            return sandbox
        if sandbox.failure:
            raise E2bError(404, f"sandbox {sandbox_id} has failed: {sandbox.failure.message}")
    raise E2bError(404, f"there is no sandbox {sandbox_id}")


def is_there(sandbox: Sandbox) -> bool:
    """One that is to be killed at its deadline is gone at that moment."""
    deadline = sandbox.timeout_at if sandbox.spec.timers.on_timeout == "delete" else None
    overdue = deadline is not None and deadline <= datetime.now(UTC)
    return sandbox.state in STATES and not (sandbox.ending or overdue or sandbox.spec.is_builder)


def template_id(sandbox: Sandbox) -> str:
    return sandbox.spec.snapshot_id or sandbox.spec.template


def variables(sandbox: Sandbox) -> dict[str, str]:
    return {
        "E2B_SANDBOX": "true",
        "E2B_SANDBOX_ID": sandbox.id,
        "E2B_TEMPLATE_ID": template_id(sandbox),
    }


def connection(request: HttpRequest, sandbox_id: str, template: str) -> Json:
    backend = backend_of(request)
    return _identity(sandbox_id, template) | {
        "domain": ports_domain_for(request),
        "envdAccessToken": tokens.issue(backend, "access", sandbox_id),
        # Even for public ports, since the code interpreter sends no other to /contexts.
        "trafficAccessToken": tokens.issue(backend, "traffic", sandbox_id),
    }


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
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def detail(request: HttpRequest, sandbox: Sandbox) -> Json:
    timers = sandbox.spec.timers
    on_timeout = "pause" if timers.on_timeout == "suspend" else "kill"
    return {
        **connection(request, sandbox.id, template_id(sandbox)),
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
