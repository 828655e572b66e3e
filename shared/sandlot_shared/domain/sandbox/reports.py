"""What the reports of workers and snapshotters lead to. One that is out of date is ignored."""

from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.id_kinds import Kind, sibling_id
from sandlot_shared.domain.operations import MAX_FETCHES, Pending
from sandlot_shared.domain.sandbox import drain, failover, resize, timers, volumes
from sandlot_shared.domain.sandbox.draft import SandboxDraft
from sandlot_shared.domain.sandbox.orders import transfer_for
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.messages import Phase, Report
from sandlot_shared.protocol.transfers import Transferred

_VM_LOST = Failure(Cause.VM_LOST, "the worker no longer has the VM")


def observe(draft: SandboxDraft, report: Report) -> None:
    sandbox, active = draft.state, draft.state.active
    if report.epoch != sandbox.epoch:
        return
    # A VM that lacked its layer has not started yet. The same instance starts after the fetch.
    ended = report.phase == Phase.STOPPED and not report.lacks_layer
    if ended and report.instance == sandbox.instance and sandbox.has_vm and not sandbox.ending:
        # A VM that has ended stays ended, so this holds whichever order the worker saw last.
        _vm_ended(draft, report)
    elif report.version == sandbox.goal_version:
        if active and active.stage == "worker":
            _answered(draft, active, report)
        elif active and active.stage == "capture":
            volumes.observe_capture(draft, report)
        if report.held and report.phase == Phase.PAUSED:
            _held(draft, report, report.held)


def observe_transfer(draft: SandboxDraft, report: Transferred) -> None:
    asked = transfer_for(draft.state)
    if not (asked and report.answers(asked)):
        return
    if report.failure:
        draft.fail(report.failure)
    elif report.direction == "fetch" and draft.state.precopying:
        drain.continue_precopy(draft)
    elif report.direction == "fetch":
        draft.emit(events.SandboxFetched(operation_id=report.operation_id))
    elif draft.first.unstored_volumes:
        volumes.record_stored(draft, asked, report)
    else:
        _stored(draft, report)


def _vm_ended(draft: SandboxDraft, report: Report) -> None:
    active = draft.state.active
    if active and active.kind == "suspend" and active.stage == "store":
        # The whole VM is captured, so nothing is lost. If the store fails, the worker answers the
        # next order with this report again.
        return
    failover.end_vm(draft, report.failure or _VM_LOST)


def _held(draft: SandboxDraft, report: Report, why: Failure) -> None:
    """A paused sandbox writes nothing but still takes memory, so only memory can hold it."""
    sandbox, active = draft.state, draft.state.active
    if report.instance != sandbox.instance or (active and active.stage in ("worker", "capture")):
        return
    is_for_memory = why.cause == Cause.HOST_OUT_OF_MEMORY
    is_known = sandbox.held is not None and sandbox.held.cause == why.cause
    if sandbox.state == "running" or (sandbox.state == "paused" and is_for_memory and not is_known):
        draft.emit(events.SandboxHeld(why))
        timers.evict_if_due(draft, draft.new_operation_id())


def _answered(draft: SandboxDraft, active: Pending, report: Report) -> None:
    sandbox = draft.state
    # These leave the phase as it is, so they can succeed in a VM that the worker has paused.
    works_paused = active.kind in ("snapshot", "fork", "network") and report.phase == Phase.PAUSED
    is_reached = report.phase == sandbox.goal or (report.held is not None and works_paused)
    if active.kind == "delete":
        if report.phase == Phase.GONE:
            draft.finish_delete()
        elif report.failure and report.failure.cause == Cause.NOT_IDLE:
            draft.fail(report.failure)
    elif report.lacks_layer and _may_fetch(sandbox, active, report.lacks_volume_layer):
        draft.emit(events.SandboxFetching(report.lacks_volume_layer, operation_id=active.id))
    elif report.failure or not is_reached:
        wrong = report.held or Failure(Cause.WORKER_ERROR, f"the VM is {report.phase}")
        draft.fail(report.failure or (_VM_LOST if report.phase == Phase.STOPPED else wrong))
    elif not sandbox.capturing:
        _complete(draft, active, report)
    elif report.capture:
        draft.emit(events.SandboxCaptured(report.capture, operation_id=active.id))
        volumes.record_capture(draft, report)


def _may_fetch(sandbox: Sandbox, active: Pending, volume_layer_id: str | None) -> bool:
    needed = [each.layer.id for each in sandbox.mounts_for(active) if each.layer]
    is_needed = volume_layer_id in needed if volume_layer_id else sandbox.origin_of(active)
    return bool(is_needed) and active.fetches < MAX_FETCHES * (1 + len(needed))


def _complete(draft: SandboxDraft, active: Pending, report: Report) -> None:
    source = report.source or "boot"
    if source == "snapshot" and active.kind == "create" and draft.state.spec.template_version:
        source = "base_snapshot"
    size = draft.state.size_after(active)
    if active.kind == "pause":
        draft.emit(events.SandboxPaused(operation_id=active.id))
        draft.succeed()
    elif active.kind == "network":
        draft.finish_network_change()
    elif active.kind == "resize" and not draft.state.starts_vm(active):
        resize.record_size(draft, size)
        draft.succeed()
    elif not draft.state.starts_vm(active):
        draft.emit(events.SandboxWoken(operation_id=active.id))
        draft.succeed()
    else:
        started: events.Event = events.SandboxWoken(source, operation_id=active.id)
        result = wire.StartResult(source=source)
        if active.kind == "create":
            started = events.SandboxCreated(source, operation_id=active.id)
        elif active.is_restore:
            assert isinstance(active.options, events.RollbackOptions)
            stored_at = active.options.origin.stored_at
            age_s = round((draft.now - stored_at).total_seconds(), 1) if stored_at else None
            snapshot_id = active.options.snapshot_id
            started = events.SandboxRestored(snapshot_id, age_s, operation_id=active.id)
        elif active.kind == "rollback":
            started = events.SandboxRolledBack(source, operation_id=active.id)
            result = wire.RollbackResult(source=source, kept_volumes=volumes.revert(draft))
        draft.emit(started)
        resize.record_size(draft, size)
        draft.succeed(result)


def _stored(draft: SandboxDraft, report: Transferred) -> None:
    sandbox, active = draft.state, draft.first
    assert active.capture and sandbox.worker_id
    instance, frozen_ms = sandbox.instance or active.id, active.capture.frozen_ms
    layer = report.layer(sandbox.family, instance, sandbox.worker_id, active.capture, draft.now)
    layer = replace(layer, volumes=volumes.commit(draft))
    stored_bytes = layer.stored_bytes + sum(each.stored_bytes for each in active.stored_volumes)
    # A capture can reach the store after its VM has ended. It is then the newest state.
    newest_id = sibling_id(Kind.SNAPSHOT, active.id) if sandbox.state == "failed" else None
    draft.emit(events.SandboxStored(layer, newest_id, operation_id=active.id))
    if active.kind == "suspend":
        draft.emit(events.SandboxSuspended(operation_id=active.id))
        if sandbox.spec.timers.checkpoint_is_default:
            # No caller asked for these checkpoints, and the suspend has stored something newer.
            draft.keep_checkpoints(0, active.id)
        draft.succeed(wire.CaptureResult(frozen_ms=frozen_ms, stored_bytes=stored_bytes))
    elif active.destination:
        drain.fetch_precopy(draft)
    elif active.kind == "snapshot":
        draft.finish_snapshot(frozen_ms, stored_bytes)
    if draft.state.state == "failed":
        failover.restore_from_late_capture(draft, active.id)
