"""Gets a sandbox ready for a call into it."""

import asyncio

from sandlot_api import operations
from sandlot_api.caller import Caller
from sandlot_api.operations import Intent
from sandlot_shared import wire
from sandlot_shared.errors import Cause, Code, Refusal
from sandlot_shared.events import Options
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.lifecycle.requests import wrong_state

_PLACEMENT_POLL_S = 0.2
_PASSING = (Cause.NO_CAPACITY, Cause.QUOTA_EXCEEDED, Cause.STORE_UNREACHABLE, Cause.TIMED_OUT)


async def until_running(caller: Caller, sandbox: Sandbox, *, wake: bool) -> Sandbox:
    """With `wake`, wakes a suspended sandbox that allows it. Without, waits until someone does."""
    while sandbox.state != "running":
        if sandbox.ending:
            raise wrong_state(sandbox)
        if wake:
            await _wake(caller, sandbox)
        elif sandbox.state in ("paused", "suspended"):
            await _until_changed(caller, sandbox)
        else:
            raise wrong_state(sandbox)
        sandbox = await caller.sandbox(sandbox.id)
    return sandbox


async def until_placed(caller: Caller, sandbox: Sandbox) -> Sandbox:
    """For one that is being created."""
    while sandbox.state == "creating":
        if sandbox.worker_id:
            return sandbox
        # A placement sends no notice.
        await asyncio.sleep(_PLACEMENT_POLL_S)
        sandbox = await caller.sandbox(sandbox.id)
    raise Refusal(Code.WRONG_STATE, "the build no longer waits for an upload")


async def _wake(caller: Caller, sandbox: Sandbox) -> None:
    under_way = [each for each in sandbox.operations if sandbox.starts_vm(each)]
    if sandbox.state != "suspended" and not (sandbox.is_lost and under_way):
        raise wrong_state(sandbox)
    if under_way:
        operation = await operations.get(caller, under_way[0].id, wire.MAX_WAIT_S)
    elif sandbox.spec.timers.auto_wake:
        command = operations.command(caller, "wake", Options(reason="call_inside"))
        operation = await operations.submit(caller, Intent(sandbox.id, command), wire.MAX_WAIT_S)
    else:
        raise wrong_state(sandbox)
    # A restore is canceled if the worker comes back.
    if (error := operation.error) and error.code != Cause.CANCELED:
        code = Code.UNAVAILABLE if error.code in _PASSING else Code.WRONG_STATE
        raise Refusal(code, f"sandbox {sandbox.id} did not wake ({error.code}): {error.message}")


async def _until_changed(caller: Caller, sandbox: Sandbox) -> None:
    with caller.backend.notices.watch(sandbox.id) as noticed:
        if (await caller.sandbox(sandbox.id)).version == sandbox.version:
            await noticed.wait()
