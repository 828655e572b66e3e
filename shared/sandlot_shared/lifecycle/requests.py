"""What callers may ask, and when each operation starts.

Operations on a sandbox run one at a time, in order. After every decision the first of them has
started, or waits for capacity. Delete cancels all before it, and a caller's always succeeds.
"""

from msgspec.structs import replace

from sandlot_shared import events
from sandlot_shared.errors import Cause, Code, Refusal
from sandlot_shared.events import Failure, Options
from sandlot_shared.id_kinds import Kind, sibling_id
from sandlot_shared.lifecycle import commands
from sandlot_shared.lifecycle.draft import Draft
from sandlot_shared.lifecycle.state import Pending, Sandbox
from sandlot_shared.wire import MAX_TAGS, OperationKind, SandboxState

# Both are part of the state that every append rewrites.
MAX_PENDING_OPERATIONS = 64
MAX_SNAPSHOTS = 100

_STATE_AFTER: dict[OperationKind, SandboxState] = {
    "pause": "paused",
    "suspend": "suspended",
    "wake": "running",
}


def wrong_state(sandbox: Sandbox) -> Refusal:
    """Says what state the sandbox is in, and which call mends that."""
    path = f"/v1/sandboxes/{sandbox.id}"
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
        detail = (
            f"has failed ({sandbox.failure.cause}); "
            f"{rescue if sandbox.instance else ''}remove it with DELETE {path}"
        )
    elif sandbox.state == "creating":
        operation_id = sandbox.operations[0].id
        detail = f"is being created; wait for it with GET /v1/operations/{operation_id}?wait=60"
    else:
        detail = f"is {sandbox.state}; wake it with POST {path}/wake"
    return Refusal(Code.WRONG_STATE, f"sandbox {sandbox.id} {detail}")


def request(draft: Draft, command: commands.Request) -> None:
    sandbox, operation_id = draft.sandbox, command.operation_id
    cancels = command.kind == "delete" and not sandbox.ending
    if not cancels and command.kind != "delete_snapshot":
        _check(sandbox, command)
    draft.emit(
        events.OperationRequested(
            command.kind, command.traceparent, command.options, operation_id=operation_id
        )
    )
    if cancels:
        failure = Failure(Cause.CANCELED, f"canceled by the delete {operation_id}")
        for pending in sandbox.operations:
            draft.emit(events.OperationCanceled(failure, operation_id=pending.id))
    elif command.kind == "delete_snapshot":
        # Its target is the snapshot, so it does not queue behind the sandbox's operations.
        for snapshot in sandbox.snapshots:
            if snapshot.id == command.options.snapshot_id:
                draft.emit(events.SnapshotDeleted(snapshot.id, operation_id=operation_id))
        result = {"snapshot_id": command.options.snapshot_id}
        draft.emit(events.OperationSucceeded(result, operation_id=operation_id))


def update(draft: Draft, command: commands.Update) -> None:
    spec = draft.sandbox.spec
    if draft.sandbox.state == "deleted":
        raise wrong_state(draft.sandbox)
    metadata = spec.metadata if command.metadata is None else command.metadata
    timers = replace(spec.timers, **{key: getattr(command.timers, key) for key in command.changed})
    restarts_timeout = "timeout_s" in command.changed
    ports = spec.public_ports if command.public_ports is None else command.public_ports
    changed = (metadata, timers, ports) != (spec.metadata, spec.timers, spec.public_ports)
    if restarts_timeout or changed:
        draft.emit(events.SandboxUpdated(metadata, timers, restarts_timeout, ports))


def change_template(draft: Draft, command: commands.ChangeTemplate) -> None:
    version = next(
        (each for each in draft.sandbox.snapshots if each.id == command.snapshot_id), None
    )
    if version is None:
        raise Refusal(Code.NOT_FOUND, "that version has just been deleted")
    if command.tag and not command.untags and len({*version.tagged_at, command.tag}) > MAX_TAGS:
        raise Refusal(Code.TOO_MANY, f"a version can be given {MAX_TAGS} tags")
    draft.emit(events.TemplateChanged(version.id, command.tag, command.pool_size, command.untags))


def start_next(draft: Draft) -> None:
    while pending := draft.sandbox.waiting:
        sandbox = draft.sandbox
        if pending.kind == "delete":
            _start_delete(draft)
        elif sandbox.spec.is_builder and sandbox.failure:
            draft.fail(sandbox.failure)
        elif pending.options.reason == "worker_lost" and not sandbox.is_lost:
            needless = Failure(Cause.CANCELED, "it is back, by its worker's or a caller's doing")
            draft.emit(events.OperationCanceled(needless, operation_id=pending.id))
        elif refusal := _obstacle(sandbox, pending.kind, pending.options):
            draft.fail(Failure(Cause.WRONG_STATE, refusal.message))
        elif _needless(sandbox, pending):
            draft.succeed()
        elif pending.kind == "snapshot" and sandbox.state == "suspended":
            draft.finish_snapshot(frozen_ms=0, stored_bytes=0)
        elif pending.kind == "network" and not sandbox.has_vm:
            draft.finish_network_change()
        elif sandbox.starts_vm(pending) and not sandbox.has_vm:
            return
        else:
            draft.emit(events.OperationStarted(operation_id=pending.id))
    sandbox = draft.sandbox
    if sandbox.spec.is_builder and not (sandbox.operations or sandbox.ending):
        request(draft, commands.Request("delete", sibling_id(Kind.OPERATION, sandbox.id)))
        _start_delete(draft)


def _start_delete(draft: Draft) -> None:
    sandbox = draft.sandbox
    if sandbox.worker_id is None or sandbox.is_lost or sandbox.state in ("suspended", "deleted"):
        draft.finish_delete()
    else:
        draft.emit(events.OperationStarted(operation_id=draft.first.id))


def _check(sandbox: Sandbox, command: commands.Request) -> None:
    if command.kind != "delete":
        if sandbox.ending:
            raise wrong_state(sandbox)
        # With operations ahead, the state at its turn is not known yet.
        if not sandbox.operations and (
            refusal := _obstacle(sandbox, command.kind, command.options)
        ):
            raise refusal
    if len(sandbox.operations) >= MAX_PENDING_OPERATIONS:
        message = f"has {MAX_PENDING_OPERATIONS} unfinished operations, the limit"
        raise Refusal(Code.TOO_MANY, f"sandbox {sandbox.id} {message}")
    if command.kind == "snapshot" and command.options.reason != "checkpoint":
        taken = sum(each.kind != "checkpoint" for each in sandbox.snapshots)
        if taken + sum(each.kind == "snapshot" for each in sandbox.operations) >= MAX_SNAPSHOTS:
            message = f"has {MAX_SNAPSHOTS} snapshots, the limit; delete one first"
            raise Refusal(Code.TOO_MANY, f"sandbox {sandbox.id} {message}")


def _obstacle(sandbox: Sandbox, kind: OperationKind, options: Options) -> Refusal | None:
    from_disk = kind == "wake" and not options.memory
    revives = kind == "rollback" or (from_disk and sandbox.instance)
    if sandbox.state == "failed" and not (revives or kind == "network"):
        return wrong_state(sandbox)
    if sandbox.state == "suspended" and kind == "pause":
        return wrong_state(sandbox)
    if sandbox.state == "paused" and from_disk:
        return Refusal(
            Code.WRONG_STATE,
            f"sandbox {sandbox.id} is paused; to boot from its disk alone, "
            f"first POST /v1/sandboxes/{sandbox.id}/suspend",
        )
    return None


def _needless(sandbox: Sandbox, pending: Pending) -> bool:
    if pending.options.reason == "call_inside" and sandbox.state == "paused":
        return True  # It was woken and paused meanwhile, and a call never undoes a pause.
    return _STATE_AFTER.get(pending.kind) == sandbox.state
