"""Which events a command leads to in a snapshot's stream."""

from datetime import datetime, timedelta
from typing import assert_never

from sandlot_shared.domain import copies, events
from sandlot_shared.domain.commands import Cancel, Expire, ObserveTransfer, Tick
from sandlot_shared.domain.decider import Decision, Draft, already_running
from sandlot_shared.domain.errors import Cause, Code, RequestError
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.snapshot import commands
from sandlot_shared.domain.snapshot.state import SnapshotState, evolve
from sandlot_shared.domain.template.commands import RemoveVersion
from sandlot_shared.protocol import wire

Command = (
    commands.Create
    | commands.Copy
    | commands.StartCopy
    | commands.Delete
    | commands.Discard
    | Cancel
    | ObserveTransfer
    | Expire
    | Tick
)

_WAITS_FOR_WORKER = timedelta(minutes=10)


def decide(state: SnapshotState | None, command: Command, now: datetime) -> Decision:
    """No events means nothing to do. Raises `RequestError` for what a caller may not ask."""
    if isinstance(command, commands.Create | commands.Copy):
        return [] if state else _open(command)
    if state is None:
        return []
    draft = Draft(evolve, state, now)
    match command:
        case commands.StartCopy():
            _start_copy(draft, command.worker_id)
        case ObserveTransfer():
            if command.worker_id == state.worker_id and (
                layer := copies.observe(draft, command.report, command.worker_id)
            ):
                _finish_copy(draft, layer)
        case Expire():
            if state.active and (failure := command.overdue(state.active, now)):
                draft.fail(failure)
        case Cancel():
            if pending := state.pending(command.operation_id):
                if pending.started_at:
                    raise already_running(pending)
                draft.cancel(pending.id)
        case commands.Delete():
            _delete(draft, command)
        case commands.Discard():
            _remove(draft, command.operation_id)
        case Tick():
            if state.snapshot and state.snapshot.expires_at and state.snapshot.expires_at <= now:
                _remove(draft, None)
        case _:
            assert_never(command)
    return draft.decision


def _open(command: commands.Create | commands.Copy) -> Decision:
    operation_id = command.operation_id
    if isinstance(command, commands.Create):
        return [events.SnapshotCreated(command.snapshot, operation_id=operation_id)]
    return [
        events.SnapshotRequested(command.snapshot_id, command.tenant_id, operation_id=operation_id),
        events.OperationRequested(
            "copy", command.traceparent, command.options, operation_id=command.operation_id
        ),
    ]


def _start_copy(draft: Draft[SnapshotState], worker_id: str | None) -> None:
    waiting = draft.state.waiting
    if waiting and worker_id:
        draft.emit(events.SnapshotCopying(worker_id, operation_id=waiting.id))
        draft.emit(events.OperationStarted(operation_id=waiting.id))
    elif waiting and draft.now >= waiting.requested_at + _WAITS_FOR_WORKER:
        draft.fail(
            Failure(Cause.NO_CAPACITY, "no worker was live, so no snapshotter could copy it")
        )


def _finish_copy(draft: Draft[SnapshotState], layer: events.Layer) -> None:
    state, active = draft.state, draft.first
    assert state.copy
    snapshot = events.Snapshot(
        id=state.id,
        tenant_id=state.tenant_id,
        name=state.copy.name,
        kind="manual",
        layer=layer,
        size=state.copy.size,
        made_from=state.copy.made_from,
        created_at=draft.now,
    )
    if state.copy.version:
        snapshot = snapshot.as_version(state.copy.version)
    draft.emit(events.SnapshotCreated(snapshot, operation_id=active.id))
    draft.succeed(
        wire.SnapshotResult(snapshot_id=state.id, frozen_ms=0, stored_bytes=layer.stored_bytes)
    )


def _delete(draft: Draft[SnapshotState], command: commands.Delete) -> None:
    """It ends at once, since the bytes are collected later. A repeated delete succeeds too."""
    if draft.state.snapshot is None:
        raise RequestError(Code.NOT_FOUND, f"there is no snapshot {draft.state.id}")
    operation_id = command.operation_id
    draft.emit(
        events.OperationRequested("delete_snapshot", command.traceparent, operation_id=operation_id)
    )
    _remove(draft, operation_id)
    draft.succeed(wire.DeleteSnapshotResult(snapshot_id=draft.state.id))


def _remove(draft: Draft[SnapshotState], operation_id: str | None) -> None:
    if snapshot := draft.state.usable:
        if snapshot.template_id:
            draft.send(snapshot.template_id, RemoveVersion(snapshot.id, operation_id))
        draft.emit(events.SnapshotDeleted(snapshot.id, operation_id=operation_id))
