"""What becomes of a sandbox whose VM or worker is lost, or comes back."""

from datetime import timedelta

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.errors import FAULT, Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.id_kinds import Kind, sibling_id
from sandlot_shared.domain.operations import MAX_PENDING_OPERATIONS
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.draft import SandboxDraft
from sandlot_shared.domain.sandbox.requests import request
from sandlot_shared.domain.sandbox.state import MAX_QUICK_RESTORES, Sandbox
from sandlot_shared.protocol.messages import Phase

# A VM that keeps ending this soon after its restores is left failed.
_QUICK_RESTORES_WITHIN = timedelta(minutes=10)


def lose(draft: SandboxDraft, command: Lose) -> None:
    sandbox, active = draft.state, draft.state.active
    # A left disk can wait for its worker, but the volumes that it has leased cannot.
    cannot_wait = command.is_from_backup or sandbox.writes_volumes
    loses_disk = cannot_wait and sandbox.left_disk_on == command.worker_id
    if sandbox.reserved_on != command.worker_id and not loses_disk:
        return
    if active and active.kind == "delete" and active.stage == "worker":
        draft.finish_delete()
    elif sandbox.has_vm or loses_disk:
        _lose_vm(draft, command)
    elif sandbox.instance:
        draft.fail(Failure(Cause.WORKER_LOST, command.why))  # It was to start beside its old disk.
    else:
        draft.emit(events.SandboxUnplaced(sandbox.epoch + 1, operation_id=draft.first.id))


def recover(draft: SandboxDraft, command: commands.Recover) -> None:
    """Once a restore is placed, the epoch has changed, and the old VM can no longer come back."""
    sandbox, report = draft.state, command.report
    is_same_vm = (command.worker_id, report.epoch, report.instance) == (
        sandbox.worker_id,
        sandbox.epoch,
        sandbox.instance,
    )
    if sandbox.is_lost and is_same_vm and report.phase not in (Phase.STOPPED, Phase.GONE):
        draft.emit(events.SandboxRecovered())


def end_vm(draft: SandboxDraft, failure: Failure) -> None:
    """The VM has ended, but its worker is there and has its disk."""
    active, restore_id = draft.state.active, draft.new_operation_id()
    # The template or the parent that it came from is no substitute for the disk that is left.
    newest_id = _newest_snapshot(draft, restore_id) if _has_own_layer(draft.state) else None
    draft.emit(events.SandboxFailed(failure, newest_id, operation_id=active.id if active else None))
    if active and active.stage in ("worker", "fetch", "capture"):
        draft.fail(failure)
    _restore_if_wanted(draft, newest_id, restore_id)


def restore_from_late_capture(draft: SandboxDraft, capture_id: str) -> None:
    """A capture has reached the store after its VM ended, and is now the newest state."""
    _restore_if_wanted(draft, _newest_snapshot(draft, capture_id), draft.new_operation_id())


def _has_own_layer(sandbox: Sandbox) -> bool:
    stored_at = sandbox.layer.stored_at if sandbox.layer else None
    return stored_at is not None and stored_at >= sandbox.created_at


def _lose_vm(draft: SandboxDraft, command: Lose) -> None:
    had_vm, message = draft.state.has_vm, command.why
    active, newest_id = draft.state.active, _newest_snapshot(draft, command.operation_id)
    message += f"; its newest snapshot is {newest_id}" if newest_id else ", and it has no snapshot"
    failure = Failure(Cause.WORKER_LOST, message)
    draft.emit(events.SandboxFailed(failure, newest_id, operation_id=active.id if active else None))
    if active and active.stage != "children":
        draft.fail(failure)
    if had_vm and not (active and active.kind == "delete"):
        _restore_if_wanted(draft, newest_id, command.operation_id)


def _restore_if_wanted(draft: SandboxDraft, snapshot_id: str | None, operation_id: str) -> None:
    """A guest's own shutdown or crash is not restored, since its creator will want to see it."""
    sandbox, layer = draft.state, draft.state.layer
    assert sandbox.failure is not None
    if sandbox.spec.on_worker_lost != "restore" or FAULT[sandbox.failure.cause] == "guest":
        return
    recent = [at for at in sandbox.restored_at if draft.now < at + _QUICK_RESTORES_WITHIN]
    is_looping = len(recent) >= MAX_QUICK_RESTORES and not sandbox.is_lost
    is_queued = any(each.is_restore for each in sandbox.operations)
    is_full = len(sandbox.operations) >= MAX_PENDING_OPERATIONS
    if snapshot_id and layer and not (is_looping or is_queued or is_full):
        options = events.RollbackOptions(
            reason="worker_lost",
            origin=layer,
            snapshot_id=snapshot_id,
            size=sandbox.layer_size,
            memory=layer.id != sandbox.booted_layer_id,
        )
        request(draft, commands.Request("rollback", operation_id, None, options))


def _newest_snapshot(draft: SandboxDraft, operation_id: str) -> str | None:
    """The id of a snapshot of the sandbox's newest layer. If there is none, this makes one."""
    if (layer := draft.state.layer) is None:
        return None
    for snapshot in draft.snapshots:
        if snapshot.layer_id == layer.id:
            return snapshot.id
    snapshot_id = sibling_id(Kind.SNAPSHOT, operation_id)
    draft.create_snapshot(snapshot_id, "checkpoint", layer.stored_at or draft.now)
    return snapshot_id
