"""Gets a sandbox ready for a call into it."""

from sandlot_api.http.caller import Caller
from sandlot_api.usecases import operations, sandbox_requests
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain.errors import LACK_OF_ROOM, Cause, Code, NoRoomYet, RequestError
from sandlot_shared.domain.events import Options
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.domain.sandbox.requests import wrong_state
from sandlot_shared.protocol import wire

_TRANSIENT_CAUSES = (*LACK_OF_ROOM, Cause.STORE_UNREACHABLE, Cause.TIMED_OUT)


async def until_running(caller: Caller, sandbox: Sandbox, *, wake: bool) -> Sandbox:
    """Returns the sandbox once it runs.

    With `wake`, a suspended sandbox is woken if it allows that. Without, this waits until someone
    else wakes it.
    """
    may_wake = wake
    while sandbox.state != "running":
        if sandbox.ending:
            raise wrong_state(sandbox)
        if sandbox.held and sandbox.state != "failed" and not may_wake:
            # The host has frozen the VM for lack of resources. Waiting, or waking it again, could
            # go on for ever.
            raise RequestError(Code.UNAVAILABLE, wrong_state(sandbox).message)
        if wake:
            await _wake(caller, sandbox)
            may_wake = False
        elif sandbox.state in ("paused", "suspended"):
            await _until_changed(caller, sandbox)
        else:
            raise wrong_state(sandbox)
        sandbox = await caller.sandbox(sandbox.id)
    return sandbox


async def _wake(caller: Caller, sandbox: Sandbox) -> None:
    under_way = [e for e in sandbox.operations if e.kind == "wake" or sandbox.starts_vm(e)]
    is_being_evicted = any(each.options.reason == "pressure" for each in sandbox.operations)
    is_coming_back = sandbox.state == "failed" and under_way
    if not (sandbox.state == "suspended" or is_being_evicted or is_coming_back):
        raise wrong_state(sandbox)
    if under_way:
        operation = await operations.get(caller, under_way[0].id, wire.MAX_WAIT_S)
    elif sandbox.spec.timers.auto_wake:
        command = sandbox_requests.command(caller, "wake", Options(reason="call_inside"))
        operation = await operations.submit(caller, Intent(sandbox.id, command), wire.MAX_WAIT_S)
    else:
        raise wrong_state(sandbox)
    # A restore is canceled if the worker comes back.
    if (error := operation.error) and error.code != Cause.CANCELED:
        code = Code.UNAVAILABLE if error.code in _TRANSIENT_CAUSES else Code.WRONG_STATE
        refusal = NoRoomYet if error.code in LACK_OF_ROOM else RequestError
        raise refusal(code, f"sandbox {sandbox.id} did not wake ({error.code}): {error.message}")


async def _until_changed(caller: Caller, sandbox: Sandbox) -> None:
    with caller.backend.event_waiters.watch(sandbox.id) as noticed:
        if (await caller.sandbox(sandbox.id)).version == sandbox.version:
            await noticed.wait()
