"""Tells a client why its command, terminal or watcher has ended together with the VM.

E2B's SDKs add advice about timeouts to every `unavailable`, so that code is left for a sandbox that
did reach its deadline. The newer ones ask `/health` when a connection breaks, and then raise their
own error for a killed sandbox. The older ones get `aborted`, whose message they pass on unchanged.
"""

import asyncio
import re
from contextlib import suppress

from sandlot_api.e2b import errors, tokens
from sandlot_api.e2b.errors import E2bError, NotRunning
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.sandbox_client import VmStopped
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.store import OUTAGES

# The first version of each SDK that asks `/health`.
_CHECKS_HEALTH_SINCE = {"python": (2, 29, 1), "js": (2, 30, 1)}
_SDK = re.compile(r"e2b-(python|js)-sdk/(\d{1,4})\.(\d{1,4})\.(\d{1,4})", re.ASCII)
# A call breaks off a moment before the scheduler records that its VM has ended.
_RECORDED_WITHIN_S = 5


class Interrupted(E2bError):
    def __init__(self, why: str, *, has_ended: bool = False) -> None:
        super().__init__(409, why)
        self.has_ended = has_ended


async def explain(request: HttpRequest, error: Exception) -> E2bError:
    """Translates the error of a call into a sandbox."""
    if not isinstance(error, VmStopped):
        return errors.translated_inside(error)
    sandbox = await _once_recorded(caller_of(request), tokens.sandbox_of(request))
    if sandbox.state == "failed" and sandbox.failure:
        why = f"the sandbox has ended: it failed ({sandbox.failure.cause})"
        return Interrupted(why, has_ended=True)
    if sandbox.ending and sandbox.timeout_fired_at:
        return NotRunning()
    if sandbox.ending:
        return Interrupted("the sandbox has ended: it was killed", has_ended=True)
    if sandbox.state != "running":
        return Interrupted("the sandbox was paused")
    return Interrupted("the sandbox's VM stopped during the call, or was replaced")


def is_told_by_hangup(request: HttpRequest, error: E2bError) -> bool:
    if not (isinstance(error, Interrupted) and error.has_ended):
        return False
    # From 2.35 on, the Python SDK's calls have the name of its RPC library instead of its own.
    if (agent := request.headers.get("user-agent", "")).startswith("connectrpc/"):
        return True
    sdk = _SDK.match(agent)
    return sdk is not None and tuple(map(int, sdk.groups()[1:])) >= _CHECKS_HEALTH_SINCE[sdk[1]]


async def _once_recorded(caller: Caller, before: Sandbox) -> Sandbox:
    """The sandbox, once it no longer runs in the VM that the call went to."""
    sandbox = before
    with caller.backend.event_waiters.watch(before.id) as noticed, suppress(TimeoutError, *OUTAGES):
        async with asyncio.timeout(_RECORDED_WITHIN_S):
            while True:
                sandbox = await caller.sandbox(before.id)
                is_same = sandbox.state == "running" and sandbox.instance == before.instance
                if sandbox.ending or not is_same:
                    break
                await noticed.wait()
                noticed.clear()
    return sandbox
