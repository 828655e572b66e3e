"""Which events a command leads to in a volume's stream.

The lease has no clock of its own. Its holder takes it, adds versions and gives it up through
follow-ups, so each of these commits together with the holder's own event. A sandbox gives it up in
the commit that records its worker as lost, and ignores that worker's captures from then on.

A file server's lease gives way to any sandbox, and to a delete.

Readers appear nowhere in this stream, so any number of them can start at once.
"""

from datetime import datetime
from typing import assert_never

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Cancel
from sandlot_shared.domain.decider import Decision, Draft, already_running, check_operation_count
from sandlot_shared.domain.errors import Cause, Code, RequestError, VolumeChanged
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.id_kinds import Kind, is_file_server, numbered_id
from sandlot_shared.domain.operations import Pending
from sandlot_shared.domain.volume import commands
from sandlot_shared.domain.volume.state import VolumeState, evolve
from sandlot_shared.protocol import wire

Command = (
    commands.Create
    | commands.Open
    | commands.Lease
    | commands.AddVersion
    | commands.Release
    | commands.Commit
    | commands.FinishCommit
    | commands.Delete
    | commands.Discard
    | Cancel
)


def decide(state: VolumeState | None, command: Command, now: datetime) -> Decision:
    """No events means nothing to do. Raises `RequestError` for what a caller may not ask."""
    if isinstance(command, commands.Create | commands.Open):
        return [] if state else _open(command)
    if isinstance(command, commands.Lease | commands.Commit) and (not state or state.is_deleted):
        called = f"the volume {state.volume.name}" if state else "the volume"
        raise RequestError(Code.NOT_FOUND, f"{called} has been deleted")
    if state is None:
        return []
    draft = Draft(evolve, state, now)
    match command:
        case commands.Lease():
            _lease(draft, command)
        case commands.AddVersion():
            _add_version(draft, command)
        case commands.Release():
            _release(draft, command)
        case commands.Commit():
            if command.writer_id and not _is_writer(state, command.writer_id):
                raise RequestError(
                    Code.UNAVAILABLE, "the volume has just had a change of writer; try again"
                )
            check_operation_count(state, f"volume {state.volume.name}")
            trace, operation_id = command.traceparent, command.operation_id
            draft.emit(events.OperationRequested("commit", trace, operation_id=operation_id))
        case commands.FinishCommit():
            _finish_commit(draft, command)
        case commands.Delete():
            _delete(draft, command)
        case commands.Discard():
            if _is_writer(state, command.writer_id):
                _release(draft, commands.Release(command.writer_id, False, command.operation_id))
                draft.emit(events.VolumeDeleted(operation_id=command.operation_id))
        case Cancel():
            if pending := state.pending(command.operation_id):
                if pending.started_at:
                    raise already_running(pending)
                draft.cancel(pending.id)
        case _:
            assert_never(command)
    _start_next(draft)
    return draft.decision


def refuse_second_writer(state: VolumeState, writer_id: str) -> None:
    if state.writer and state.writer.id != writer_id:
        advice = "mount it read-only, make another volume from it, or delete that writer"
        raise RequestError(
            Code.WRONG_STATE, f"{_held_by(state)}, and takes one at a time; {advice}"
        )


def _open(command: commands.Create | commands.Open) -> Decision:
    operation_id = command.operation_id
    created = events.VolumeCreated(command.volume, operation_id=operation_id)
    if isinstance(command, commands.Create):
        trace, operation_id = command.traceparent, command.operation_id
        return [
            created,
            events.OperationRequested("create_volume", trace, operation_id=operation_id),
            events.OperationSucceeded({"volume_id": command.volume.id}, operation_id=operation_id),
        ]
    if writer := command.writer:
        return [created, events.VolumeLeased(writer.id, writer.name, operation_id=operation_id)]
    return [created]


def _lease(draft: Draft[VolumeState], command: commands.Lease) -> None:
    volume, writer = draft.state.volume, command.writer
    if not is_file_server(writer.id):
        _release_file_server(draft)
    refuse_second_writer(draft.state, writer.id)
    if command.version != volume.version:
        raise VolumeChanged(
            Code.WRONG_STATE,
            f"another writer has taken the volume {volume.name} from version {command.version} to "
            f"{volume.version}, so this sandbox can no longer write to it; create a new one",
        )
    draft.emit(events.VolumeLeased(writer.id, writer.name, operation_id=command.operation_id))


def _add_version(draft: Draft[VolumeState], command: commands.AddVersion) -> None:
    state = draft.state
    if is_file_server(command.writer_id) and not _is_writer(state, command.writer_id):
        return  # It is not told when its lease is taken, and goes on with its open reads.
    if not _is_writer(state, command.writer_id) or command.number != state.volume.version + 1:
        why = f"{command.writer_id} no longer has the lease on the volume {state.volume.name}"
        raise RequestError(Code.WRONG_STATE, why)
    draft.emit(
        events.VolumeCommitted(
            command.number,
            command.layer,
            command.writer_id,
            command.reverts,
            operation_id=command.operation_id,
        )
    )


def _release(draft: Draft[VolumeState], command: commands.Release) -> None:
    if not _is_writer(draft.state, command.writer_id):
        return
    while draft.state.operations:
        draft.fail(Failure(Cause.WRONG_STATE, f"its writer, {command.writer_id}, has ended"))
    draft.emit(
        events.VolumeReleased(command.writer_id, command.is_lost, operation_id=command.operation_id)
    )


def _release_file_server(draft: Draft[VolumeState]) -> None:
    """Its commits that are under way fail, so their changes are never acknowledged."""
    if (writer := draft.state.writer) and is_file_server(writer.id):
        _release(draft, commands.Release(writer.id))


def _start_next(draft: Draft[VolumeState]) -> None:
    """Only commits wait. Without a writer, the newest version is all that there is."""
    while commit := draft.state.waiting:
        if writer := draft.state.writer:
            draft.emit(events.OperationStarted(operation_id=commit.id))
            capture = commands.CaptureVolume(
                draft.state.id, _capture_id(commit), commit.traceparent
            )
            draft.send(writer.id, capture)
        else:
            draft.succeed(wire.CommitResult(version=draft.state.volume.version, stored_bytes=0))


def _finish_commit(draft: Draft[VolumeState], command: commands.FinishCommit) -> None:
    active, outcome = draft.state.active, command.outcome
    if active is None or _capture_id(active) != command.capture_id:
        return
    if not isinstance(outcome, Failure):
        draft.succeed(wire.CommitResult(version=draft.state.volume.version, stored_bytes=outcome))
    elif outcome.cause == Cause.CANCELED:
        draft.cancel(active.id, outcome)
    else:
        draft.fail(outcome)


def _delete(draft: Draft[VolumeState], command: commands.Delete) -> None:
    """It ends at once, since the bytes are collected later. A repeated delete succeeds too."""
    _release_file_server(draft)
    state, operation_id = draft.state, command.operation_id
    if state.writer:
        raise RequestError(Code.WRONG_STATE, f"{_held_by(state)}; delete that first")
    draft.emit(
        events.OperationRequested("delete_volume", command.traceparent, operation_id=operation_id)
    )
    if not state.is_deleted:
        draft.emit(events.VolumeDeleted(operation_id=operation_id))
    draft.succeed(wire.VolumeResult(volume_id=state.id))


def _is_writer(state: VolumeState, writer_id: str) -> bool:
    return state.writer is not None and state.writer.id == writer_id


def _held_by(state: VolumeState) -> str:
    assert state.writer is not None
    writer = state.writer
    called = f"{writer.name} ({writer.id})" if writer.name else writer.id
    return f"the volume {state.volume.name} has a writer, {called}"


def _capture_id(commit: Pending) -> str:
    """The id of the writer's operation that captures the volume."""
    return numbered_id(Kind.OPERATION, commit.id, 0)
