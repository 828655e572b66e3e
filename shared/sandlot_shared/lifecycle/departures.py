"""What becomes of a sandbox whose worker is lost, comes back, or is being drained."""

from sandlot_shared import events
from sandlot_shared.errors import Cause
from sandlot_shared.events import Failure, Options, Snapshot
from sandlot_shared.id_kinds import Kind, sibling_id
from sandlot_shared.lifecycle import commands
from sandlot_shared.lifecycle.draft import Draft
from sandlot_shared.lifecycle.requests import MAX_PENDING_OPERATIONS, request
from sandlot_shared.messages import Phase


def lose(draft: Draft, command: commands.Lose) -> None:
    sandbox, active = draft.sandbox, draft.sandbox.active
    if sandbox.reserved_on != command.worker_id:
        return
    message = f"its worker, {command.worker_id}, has stopped answering"
    if active and active.kind == "delete":
        draft.finish_delete()
    elif sandbox.has_vm:
        _lose_vm(draft, command, message)
    elif sandbox.instance:
        draft.fail(Failure(Cause.WORKER_LOST, message))  # It was to start beside its old disk.
    else:
        draft.emit(events.SandboxUnplaced(sandbox.epoch + 1, operation_id=draft.first.id))


def recover(draft: Draft, command: commands.Recover) -> None:
    """A restore elsewhere has a new epoch from its placement on, and so rules this out."""
    sandbox, report = draft.sandbox, command.report
    is_same_vm = (command.worker_id, report.epoch, report.instance) == (
        sandbox.worker_id,
        sandbox.epoch,
        sandbox.instance,
    )
    if sandbox.is_lost and is_same_vm and report.phase not in (Phase.STOPPED, Phase.GONE):
        draft.emit(events.SandboxRecovered())


def move(draft: Draft, command: commands.Move) -> None:
    """One that is paused stays suspended, since a wake would let it run."""
    sandbox, options = draft.sandbox, Options(reason="drain")
    if sandbox.has_vm and sandbox.worker_id == command.worker_id and not sandbox.operations:
        request(draft, commands.Request("suspend", command.suspend_id, None, options))
        if sandbox.state == "running":
            request(draft, commands.Request("wake", command.wake_id, None, options))


def _lose_vm(draft: Draft, command: commands.Lose, message: str) -> None:
    active, newest = draft.sandbox.active, _newest_snapshot(draft, command.operation_id)
    message += f"; its newest snapshot is {newest.id}" if newest else ", and it has no snapshot"
    failure = Failure(Cause.WORKER_LOST, message)
    operation_id = active.id if active else None
    draft.emit(
        events.SandboxFailed(failure, newest.id if newest else None, operation_id=operation_id)
    )
    if active and active.stage != "children":
        draft.fail(failure)
    wanted = draft.sandbox.spec.on_worker_lost == "restore"
    if wanted and newest and len(draft.sandbox.operations) < MAX_PENDING_OPERATIONS:
        options = Options(reason="worker_lost", origin=newest.layer, snapshot_id=newest.id)
        request(draft, commands.Request("rollback", command.operation_id, None, options))


def _newest_snapshot(draft: Draft, operation_id: str) -> Snapshot | None:
    """The last state that was stored. If that was a suspend's, it gets a name now."""
    if (layer := draft.sandbox.layer) is None:
        return None
    for snapshot in draft.sandbox.snapshots:
        if snapshot.layer.id == layer.id:
            return snapshot
    snapshot = Snapshot(
        id=sibling_id(Kind.SNAPSHOT, operation_id),
        name=None,
        kind="checkpoint",
        layer=layer,
        created_at=layer.stored_at or draft.now,
        expires_at=None,
    )
    draft.emit(events.SnapshotCreated(snapshot))
    draft.keep_checkpoints(draft.sandbox.spec.timers.checkpoints_kept, None)
    return snapshot
