"""What the reports of workers and snapshotters lead to. One that is out of date is ignored."""

from sandlot_shared import events
from sandlot_shared.errors import Cause
from sandlot_shared.events import Failure
from sandlot_shared.lifecycle.draft import Draft
from sandlot_shared.lifecycle.orders import transfer_for
from sandlot_shared.lifecycle.state import Pending
from sandlot_shared.messages import Phase, Report
from sandlot_shared.transfers import Transferred

# The worker can evict a layer between its fetch and its use.
_MAX_FETCHES = 3
_VM_LOST = Failure(Cause.VM_LOST, "the worker no longer has the VM")


def observe(draft: Draft, report: Report) -> None:
    sandbox, active = draft.sandbox, draft.sandbox.active
    if report.epoch != sandbox.epoch:
        return
    # One that lacked its layer had not begun: after the fetch, the same instance is started.
    ended = report.phase == Phase.STOPPED and not report.lacks_layer
    if ended and report.instance == sandbox.instance and sandbox.has_vm and not sandbox.ending:
        # A VM that has ended stays ended, so this holds whichever order the worker saw last.
        _vm_ended(draft, report)
    elif active and active.stage == "worker" and report.version == sandbox.goal_version:
        _answered(draft, active, report)


def observe_transfer(draft: Draft, report: Transferred) -> None:
    asked = transfer_for(draft.sandbox)
    if not asked or (asked.operation_id, asked.direction) != (
        report.operation_id,
        report.direction,
    ):
        return
    if report.failure:
        draft.fail(report.failure)
    elif report.direction == "fetch":
        draft.emit(events.SandboxFetched(operation_id=report.operation_id))
    else:
        _stored(draft, report)


def _vm_ended(draft: Draft, report: Report) -> None:
    active = draft.sandbox.active
    if active and active.kind == "suspend" and active.stage == "store":
        return  # All of it is captured. If the store fails, the next order brings this back.
    failure = report.failure or _VM_LOST
    draft.emit(events.SandboxFailed(failure, operation_id=active.id if active else None))
    if active and active.stage in ("worker", "fetch"):
        draft.fail(failure)


def _answered(draft: Draft, active: Pending, report: Report) -> None:
    sandbox = draft.sandbox
    if active.kind == "delete":
        if report.phase == Phase.GONE:
            draft.finish_delete()
        elif report.failure and report.failure.cause == Cause.NOT_IDLE:
            draft.fail(report.failure)
    elif report.lacks_layer and sandbox.origin_of(active) and active.fetches < _MAX_FETCHES:
        draft.emit(events.SandboxFetching(operation_id=active.id))
    elif report.failure or report.phase != sandbox.goal:
        wrong = Failure(Cause.WORKER_ERROR, f"the VM is {report.phase}")
        draft.fail(report.failure or (_VM_LOST if report.phase == Phase.STOPPED else wrong))
    elif not sandbox.capturing:
        _complete(draft, active, report)
    elif report.capture:
        draft.emit(events.SandboxCaptured(report.capture, operation_id=active.id))


def _complete(draft: Draft, active: Pending, report: Report) -> None:
    source = report.source or "boot"
    if source == "snapshot" and active.kind == "create" and draft.sandbox.spec.template_version:
        source = "base_snapshot"
    if active.kind == "pause":
        draft.emit(events.SandboxPaused(operation_id=active.id))
        draft.succeed()
    elif active.kind == "network":
        draft.finish_network_change()
    elif not draft.sandbox.starts_vm(active):
        draft.emit(events.SandboxWoken(operation_id=active.id))
        draft.succeed()
    else:
        started: events.Event = events.SandboxWoken(source, operation_id=active.id)
        if active.kind == "create":
            started = events.SandboxCreated(source, operation_id=active.id)
        elif active.options.reason == "worker_lost":
            stored_at = active.options.origin and active.options.origin.stored_at
            age_s = round((draft.now - stored_at).total_seconds(), 1) if stored_at else None
            snapshot_id = active.options.snapshot_id
            started = events.SandboxRestored(snapshot_id, age_s, operation_id=active.id)
        elif active.kind == "rollback":
            started = events.SandboxRolledBack(source, operation_id=active.id)
        draft.emit(started)
        draft.succeed(source=source)


def _stored(draft: Draft, report: Transferred) -> None:
    sandbox, active = draft.sandbox, draft.first
    assert active.capture and sandbox.worker_id
    layer = events.Layer(
        id=active.layer_id,
        family=sandbox.family,
        instance=sandbox.instance or active.id,
        worker_id=sandbox.worker_id,
        capture=active.capture,
        stored_bytes=report.stored_bytes,
        whole_bytes=report.whole_bytes,
        public_layers=report.public_layers,
        stored_at=draft.now,
    )
    draft.emit(events.SandboxStored(layer, operation_id=active.id))
    costs = {"frozen_ms": active.capture.frozen_ms, "stored_bytes": report.stored_bytes}
    if active.kind == "suspend" or active.options.foreign:
        draft.emit(events.SandboxSuspended(operation_id=active.id))
        draft.succeed(**costs)
    elif active.kind == "snapshot":
        draft.finish_snapshot(**costs)
