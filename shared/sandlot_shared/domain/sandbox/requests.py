"""What callers may ask, and when each operation starts.

Operations on a sandbox run one at a time, in order. After every decision the first of them has
started, or waits for capacity. A delete cancels all before it. If a caller asked for it, it fails
only when it cannot store the sandbox's volumes.
"""

from msgspec import UNSET
from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Cancel
from sandlot_shared.domain.decider import (
    already_running,
    check_operation_bytes,
    check_operation_count,
)
from sandlot_shared.domain.errors import Cause, Code, RequestError
from sandlot_shared.domain.events import Failure, Options
from sandlot_shared.domain.operations import Pending
from sandlot_shared.domain.sandbox import commands, moves, resize, volumes
from sandlot_shared.domain.sandbox.draft import SandboxDraft
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.domain.template.commands import FinishCapture
from sandlot_shared.domain.volume.commands import CaptureVolume, FinishCommit
from sandlot_shared.protocol.wire import OperationKind, SandboxState

MAX_SNAPSHOTS = 100

_STATE_AFTER: dict[OperationKind, SandboxState] = {
    "pause": "paused",
    "suspend": "suspended",
    "wake": "running",
}


def wrong_state(sandbox: Sandbox) -> RequestError:
    """Says what state the sandbox is in, and which call changes that."""
    path = f"/v1/sandboxes/{sandbox.id}"
    if sandbox.departure:
        why = f"has moved to the region {sandbox.departure.region}; send the call again"
        return RequestError(Code.UNAVAILABLE, f"sandbox {sandbox.id} {why}")
    if sandbox.ending:
        being = "" if sandbox.state == "deleted" else "being "
        detail = f"is {being}deleted; create another with POST /v1/sandboxes"
    elif sandbox.is_lost and (newest := sandbox.newest_snapshot_id):
        detail = (
            f"has lost its worker; wait for that to return, or POST {path}/rollback "
            f'with {{"snapshot_id": "{newest}"}}'
        )
    elif sandbox.state == "failed" and sandbox.failure:
        rescue = f'boot its disk with POST {path}/wake and {{"memory": false}}, or '
        if newest := sandbox.newest_snapshot_id:
            rescue += f'POST {path}/rollback with {{"snapshot_id": "{newest}"}}, or '
        detail = (
            f"has failed ({sandbox.failure.cause}); "
            f"{rescue if sandbox.instance else ''}remove it with DELETE {path}"
        )
    elif sandbox.state == "creating":
        operation_id = sandbox.operations[0].id
        detail = f"is being created; wait for it with GET /v1/operations/{operation_id}?wait=60"
    else:
        why = f" ({sandbox.held.cause}: {sandbox.held.message})" if sandbox.held else ""
        why += " without its memory" * sandbox.is_suspended_without_memory
        detail = f"is {sandbox.state}{why}; wake it with POST {path}/wake"
        if sandbox.held and sandbox.held.cause == Cause.HOST_DISK_FULL:
            detail += (
                ", and then at once stop what writes, remove files and run `sudo fstrim /`. "
                "Or suspend it while there is room for that"
            )
    if sandbox.is_lost and sandbox.writes_volumes and not sandbox.ending:
        detail += ". It cannot run again once another writer has changed its volume"
    return RequestError(Code.WRONG_STATE, f"sandbox {sandbox.id} {detail}")


def request(draft: SandboxDraft, command: commands.Request) -> None:
    sandbox, operation_id = draft.state, command.operation_id
    cancels = command.kind == "delete" and not sandbox.ending
    if not cancels:
        _check(draft, command)
    draft.emit(
        events.OperationRequested(
            command.kind, command.traceparent, command.options, operation_id=operation_id
        )
    )
    if command.kind in ("fork", "network"):  # Only these have options that can be large.
        check_operation_bytes(draft.state, f"sandbox {sandbox.id}")
    if cancels:
        failure = Failure(Cause.CANCELED, f"canceled by the delete {operation_id}")
        for pending in sandbox.operations:
            draft.cancel(pending.id, failure)


def capture_for_build(draft: SandboxDraft, command: commands.CaptureForBuild) -> None:
    """The build's caller may have been answered long ago, so a refusal fails the build instead."""
    # A template has no volumes, and so cannot have a memory in which some are mounted.
    options = (
        replace(command.options, memory=False) if draft.state.spec.volumes else command.options
    )
    capture = commands.Request("snapshot", command.operation_id, command.traceparent, options)
    try:
        request(draft, capture)
    except RequestError as error:
        assert command.options.template_id is not None
        failure = Failure(Cause.WRONG_STATE, error.message)
        draft.send(command.options.template_id, FinishCapture(command.operation_id, failure))


def capture_volume(draft: SandboxDraft, command: CaptureVolume) -> None:
    """As for a build, a refusal fails the volume's commit."""
    options = events.CommitOptions(volume_id=command.volume_id)
    try:
        request(
            draft, commands.Request("commit", command.operation_id, command.traceparent, options)
        )
    except RequestError as error:
        failure = Failure(Cause.WRONG_STATE, error.message)
        draft.send(command.volume_id, FinishCommit(command.operation_id, failure))


def cancel(draft: SandboxDraft, command: Cancel) -> None:
    """A sandbox whose create is canceled has never run, so it is deleted."""
    sandbox = draft.state
    if (pending := sandbox.pending(command.operation_id)) is None:
        return
    if pending.started_at:
        raise already_running(pending)
    if pending.options.reason == "ceiling":
        why = f"the operation {pending.id} applies the operator's ceiling, and cannot be canceled"
        raise RequestError(Code.PERMISSION_DENIED, why)
    if pending.kind != "create":
        draft.cancel(pending.id)
        return
    for behind in sandbox.operations[1:]:
        draft.cancel(behind.id, Failure(Cause.CANCELED, f"the create {pending.id} was canceled"))
    draft.emit(events.SandboxDeleted(operation_id=pending.id))
    draft.cancel(pending.id)


def update(draft: SandboxDraft, command: commands.Update) -> None:
    spec = draft.state.spec
    if draft.state.state == "deleted":
        raise wrong_state(draft.state)
    metadata = spec.metadata if command.metadata is None else command.metadata
    timers = replace(spec.timers, **{key: getattr(command.timers, key) for key in command.changed})
    restarts_timeout = "timeout_s" in command.changed
    ports = spec.public_ports if command.public_ports is None else command.public_ports
    region = spec.replica_region if command.replica_region is UNSET else command.replica_region
    before = spec.metadata, spec.timers, spec.public_ports, spec.replica_region
    if restarts_timeout or (metadata, timers, ports, region) != before:
        draft.emit(events.SandboxUpdated(metadata, timers, restarts_timeout, ports, region))


def confine(draft: SandboxDraft, command: commands.Confine) -> None:
    """The change of network passes the queue's limits, so that a full queue cannot keep it out."""
    sandbox, narrow = draft.state, command.narrow_network
    if sandbox.state == "deleted":
        return
    update(
        draft, commands.Update(None, public_ports=command.narrow_ports(sandbox.spec.public_ports))
    )
    if sandbox.ending or any(each.options.reason == "ceiling" for each in sandbox.operations):
        return
    # A narrower change that the tenant has queued is not enough, since the tenant can cancel it.
    if any(narrow(each) != each for each in (sandbox.spec.network, sandbox.coming_network)):
        options = events.NetworkOptions(reason="ceiling", network=narrow(sandbox.coming_network))
        draft.emit(
            events.OperationRequested("network", None, options, operation_id=command.operation_id)
        )


def start_next(draft: SandboxDraft) -> None:
    while pending := moves.next_operation(draft):
        sandbox = draft.state
        if pending.kind == "delete":
            _start_delete(draft)
        elif pending.is_restore and sandbox.state != "failed":
            draft.cancel(pending.id, Failure(Cause.CANCELED, "the sandbox is running again"))
        elif error := _obstacle(sandbox, pending.kind, pending.options):
            draft.fail(Failure(Cause.WRONG_STATE, error.message))
        elif pending.kind == "move":
            moves.start(draft)
        elif _needless(sandbox, pending):
            draft.succeed()
        elif pending.kind == "snapshot" and sandbox.state == "suspended":
            draft.finish_snapshot(frozen_ms=0, stored_bytes=0)
        elif pending.kind == "commit" and sandbox.state == "suspended":
            if sandbox.has_unsynced_volumes:
                draft.fail(_unsynced(sandbox))
            else:
                draft.finish_commit()
        elif pending.kind == "network" and not sandbox.has_vm:
            draft.finish_network_change()
        elif resize.must_wake_first(sandbox):
            resize.wake_first(draft)
        elif kept := volumes.to_commit_first(sandbox):
            for mount in kept:
                options = events.CommitOptions(reason="rollback", volume_id=mount.volume_id)
                draft.request_step("commit", options)
        elif sandbox.needs_room(pending):
            return
        else:
            draft.emit(events.OperationStarted(operation_id=pending.id))


def _start_delete(draft: SandboxDraft) -> None:
    sandbox, delete = draft.state, draft.first
    must_be_whole = (
        delete.wants_commit and delete.options.reason == "caller" and sandbox.writes_volumes
    )
    if must_be_whole and sandbox.state == "suspended" and sandbox.has_unsynced_volumes:
        advice = ", or delete it with commit=false (--no-commit) to drop them"
        draft.fail(_unsynced(sandbox, advice))
    elif sandbox.worker_id is None or sandbox.is_lost or sandbox.state in ("suspended", "deleted"):
        draft.finish_delete()
    else:
        draft.emit(events.OperationStarted(operation_id=delete.id))


def _unsynced(sandbox: Sandbox, advice: str = "") -> Failure:
    why = (
        f"sandbox {sandbox.id} could not sync when it was suspended, so its memory may hold writes "
        f"that its volumes lack; wake it first{advice}"
    )
    return Failure(Cause.WRONG_STATE, why)


def check_state(sandbox: Sandbox, kind: OperationKind, options: Options) -> None:
    """Refuses an operation that cannot succeed in the sandbox's state."""
    if sandbox.ending:
        raise wrong_state(sandbox)
    # With operations ahead, the state at its turn is not known yet.
    if not sandbox.operations and (error := _obstacle(sandbox, kind, options)):
        raise error


def _check(draft: SandboxDraft, command: commands.Request) -> None:
    sandbox = draft.state
    if command.kind != "delete" or sandbox.departure:
        check_state(sandbox, command.kind, command.options)
    check_operation_count(sandbox, f"sandbox {sandbox.id}")
    if command.kind == "snapshot" and command.options.reason == "caller":
        taken = sum(each.kind == "manual" for each in draft.snapshots)
        if taken + sum(each.kind == "snapshot" for each in sandbox.operations) >= MAX_SNAPSHOTS:
            message = f"has {MAX_SNAPSHOTS} snapshots, the limit; delete one first"
            raise RequestError(Code.TOO_MANY, f"sandbox {sandbox.id} {message}")


def _obstacle(sandbox: Sandbox, kind: OperationKind, options: Options) -> RequestError | None:
    from_disk = isinstance(options, events.WakeOptions) and not options.memory
    revives = kind == "rollback" or (from_disk and sandbox.instance)
    revives = revives or (kind == "resize" and sandbox.left_disk_on)
    needs_no_vm = kind == "network" or (kind == "commit" and sandbox.left_disk_on)
    if sandbox.state == "failed" and not (revives or needs_no_vm):
        return wrong_state(sandbox)
    if (sandbox.state, kind) in (("suspended", "pause"), ("paused", "resize")):
        return wrong_state(sandbox)
    if isinstance(options, events.ResizeOptions):
        return resize.obstacle(sandbox, options)
    if options.reason == "call_inside" and sandbox.is_suspended_without_memory:
        # The call's sender expects the processes that were running, so only a wake may boot it.
        return wrong_state(sandbox)
    if (
        options.reason == "call_inside"
        and sandbox.loss
        and sandbox.spec.on_worker_lost != "restore"
    ):
        return wrong_state(sandbox)  # It goes back to older state only if a caller asks for that.
    if isinstance(options, events.SuspendOptions | events.SnapshotOptions) and not options.memory:
        return _obstacle_to_disk_capture(sandbox)
    if sandbox.state == "paused" and from_disk:
        return RequestError(
            Code.WRONG_STATE,
            f"sandbox {sandbox.id} is paused; to boot from its disk alone, "
            f"first POST /v1/sandboxes/{sandbox.id}/suspend",
        )
    return None


def _obstacle_to_disk_capture(sandbox: Sandbox) -> RequestError | None:
    """Only a guest that runs can write out the files that are still in its memory."""
    if sandbox.state == "running" or sandbox.is_suspended_without_memory:
        return None
    return RequestError(
        Code.WRONG_STATE,
        f"sandbox {sandbox.id} is {sandbox.state}, and its memory may hold files that are not on "
        f"its disk; to store the disk alone, first POST /v1/sandboxes/{sandbox.id}/wake",
    )


def _needless(sandbox: Sandbox, pending: Pending) -> bool:
    if pending.options.reason == "call_inside" and sandbox.state == "paused":
        return True  # It was woken and paused meanwhile, and a call never undoes a pause.
    if pending.kind == "resize":
        return sandbox.size_after(pending) == sandbox.spec.size
    return _STATE_AFTER.get(pending.kind) == sandbox.state
