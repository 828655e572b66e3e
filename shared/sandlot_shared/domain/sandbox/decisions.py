"""Which events a command leads to in a sandbox's stream."""

from collections.abc import Sequence
from datetime import datetime
from typing import assert_never

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Cancel, Expire, Lose, Observe, ObserveTransfer, Tick
from sandlot_shared.domain.decider import Decision
from sandlot_shared.domain.ownership import Claim
from sandlot_shared.domain.placement import GiveUpWaiting, Place
from sandlot_shared.domain.sandbox import (
    commands,
    drain,
    failover,
    file_server,
    moves,
    reports,
    requests,
    resize,
    timers,
    volumes,
)
from sandlot_shared.domain.sandbox.capacity import demand_of
from sandlot_shared.domain.sandbox.draft import SandboxDraft, SnapshotRef
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.domain.volume.commands import CaptureVolume

Command = (
    commands.Create
    | commands.Request
    | commands.Update
    | commands.Confine
    | commands.CaptureForBuild
    | commands.WithdrawCapture
    | commands.FinishFork
    | commands.Checkpoint
    | commands.Recover
    | commands.Move
    | commands.ObserveReplica
    | commands.MissReplica
    | commands.Arrive
    | Claim
    | CaptureVolume
    | Cancel
    | Place
    | GiveUpWaiting
    | Observe
    | ObserveTransfer
    | Expire
    | Tick
    | Lose
)


def decide(
    sandbox: Sandbox | None, command: Command, now: datetime, snapshots: Sequence[SnapshotRef] = ()
) -> Decision:
    """No events means nothing to do. Raises `RequestError` for what a caller may not ask.

    The sandbox's `snapshots`, oldest first, have streams of their own and so are an argument.
    """
    if isinstance(command, commands.Create):
        return [] if sandbox else _create(command)
    if isinstance(command, commands.Arrive):
        return moves.arrive(sandbox, command)
    if sandbox is None:
        return []
    draft = SandboxDraft(sandbox, now, snapshots)
    match command:
        case commands.Request():
            requests.request(draft, command)
        case commands.Update():
            requests.update(draft, command)
        case commands.Confine():
            requests.confine(draft, command)
        case commands.CaptureForBuild():
            requests.capture_for_build(draft, command)
        case commands.WithdrawCapture():
            if (capture := sandbox.pending(command.operation_id)) and not capture.started_at:
                draft.cancel(capture.id)
        case CaptureVolume():
            requests.capture_volume(draft, command)
        case Cancel():
            requests.cancel(draft, command)
        case Place():
            _place(draft, command)
        case GiveUpWaiting():
            if command.ends(demand_of(sandbox), now):
                draft.fail(command.failure)
        case Observe():
            if command.worker_id == sandbox.worker_id:
                reports.observe(draft, command.report)
        case ObserveTransfer():
            if command.worker_id == sandbox.transfers_on:
                reports.observe_transfer(draft, command.report)
        case commands.FinishFork():
            if sandbox.active and sandbox.active.id == command.operation_id:
                draft.succeed(command.result)
        case Expire():
            timers.expire(draft, command)
        case Tick():
            timers.tick(draft, command)
        case commands.Checkpoint():
            timers.checkpoint(draft, command)
        case Lose():
            failover.lose(draft, command)
        case commands.Recover():
            failover.recover(draft, command)
        case commands.Move():
            drain.move(draft, command)
        case commands.ObserveReplica():
            moves.observe_replica(draft, command)
        case commands.MissReplica():
            moves.miss_replica(draft, command)
        case Claim():
            moves.relinquish(draft, command)
        case _:
            assert_never(command)
    file_server.delete_if_stopped(draft)
    drain.cancel_precopy_if_in_the_way(draft)
    requests.start_next(draft)
    volumes.follow_leases(draft, sandbox)
    return draft.decision


def _create(command: commands.Create) -> Decision:
    sandbox_id, tenant_id = command.sandbox_id, command.tenant_id
    operation_id = command.operation_id
    spec, leases = volumes.on_create(sandbox_id, tenant_id, command.spec, operation_id)
    return [
        events.SandboxRequested(sandbox_id, tenant_id, spec, operation_id=operation_id),
        events.OperationRequested(
            "create", command.traceparent, command.options, operation_id=operation_id
        ),
        *leases,
    ]


def _place(draft: SandboxDraft, command: Place) -> None:
    """The worker was chosen for one operation, and may not suit the next."""
    waiting = draft.state.waiting
    if not (waiting and waiting.id == command.operation_id):
        return
    if draft.state.has_vm:
        resize.place_running(draft, command.worker_id)
    elif not resize.would_leave_disk(draft.state, command.worker_id):
        epoch = draft.state.epoch + 1
        draft.emit(events.SandboxPlaced(command.worker_id, epoch, operation_id=waiting.id))
        draft.emit(events.OperationStarted(operation_id=waiting.id))
