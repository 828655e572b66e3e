"""The course of a build. A template's builds run one at a time, in the order of their requests.

A build with a recipe gets a VM of its own:

    build.placed [build.fetching, build.fetched] build.ready, build.captured, template.version_added

A build from a sandbox asks that sandbox's stream for a capture, and adds the version when the
answer comes. A report that is out of date is ignored.
"""

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Cancel, Expire, Lose, Observe, ObserveTransfer
from sandlot_shared.domain.decider import CANCELED_BY_CALLER, Draft
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure, SnapshotOptions
from sandlot_shared.domain.id_kinds import Kind, numbered_id, sibling_id
from sandlot_shared.domain.operations import MAX_FETCHES, Pending
from sandlot_shared.domain.placement import Place
from sandlot_shared.domain.sandbox.commands import CaptureForBuild, WithdrawCapture
from sandlot_shared.domain.snapshot.commands import Create
from sandlot_shared.domain.template.commands import Captured, FinishCapture
from sandlot_shared.domain.template.orders import transfer_for
from sandlot_shared.domain.template.state import Template, family_of, options_of
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.messages import Phase


def start_next(draft: Draft[Template]) -> None:
    """A build from a sandbox needs no worker of its own, so it starts as soon as it is first."""
    waiting = draft.state.waiting
    if waiting and (sandbox_id := options_of(waiting).sandbox_id):
        draft.emit(events.OperationStarted(operation_id=waiting.id))
        options = SnapshotOptions(
            reason="build", template_id=draft.state.id, memory=waiting.wants_memory
        )
        draft.send(sandbox_id, CaptureForBuild(_capture_id(waiting), waiting.traceparent, options))


def finish_capture(draft: Draft[Template], command: FinishCapture) -> None:
    active = draft.state.active
    if active is None or _capture_id(active) != command.capture_id:
        return  # The build was canceled while the sandbox was being captured.
    if isinstance(command.outcome, Captured):
        _add_version(draft, command.outcome)
    elif command.outcome.cause == Cause.CANCELED:
        draft.cancel(active.id, command.outcome)
    else:
        draft.fail(command.outcome)


def cancel(draft: Draft[Template], command: Cancel) -> None:
    if build := draft.state.pending(command.operation_id):
        draft.cancel(build.id, command.why or CANCELED_BY_CALLER)
        if build.started_at and (sandbox_id := options_of(build).sandbox_id):
            draft.send(sandbox_id, WithdrawCapture(_capture_id(build)))


def place(draft: Draft[Template], command: Place) -> None:
    waiting, last_vm = draft.state.waiting, draft.state.vm
    if waiting and waiting.id == command.operation_id:
        epoch = last_vm.epoch + 1 if last_vm else 1
        draft.emit(events.BuildPlaced(command.worker_id, epoch, operation_id=waiting.id))
        draft.emit(events.OperationStarted(operation_id=waiting.id))


def observe(draft: Draft[Template], command: Observe) -> None:
    vm, report = draft.state.running_vm, command.report
    if vm is None or draft.first.stage not in ("worker", "capture"):
        return
    if (command.worker_id, report.sandbox_id) != (vm.worker_id, vm.id):
        return
    if report.rank != (vm.epoch, vm.order_version):
        return
    build = draft.first
    is_starting = build.stage == "worker"
    if report.lacks_layer and is_starting and build.origin and build.fetches < MAX_FETCHES:
        draft.emit(events.BuildFetching(operation_id=build.id))
    elif report.failure:
        draft.fail(report.failure)
    elif report.capture and not is_starting:
        draft.emit(events.BuildCaptured(report.capture, operation_id=build.id))
    elif report.phase != Phase.RUNNING:
        draft.fail(report.held or Failure(Cause.VM_LOST, f"the build's VM is {report.phase}"))
    elif is_starting:
        draft.emit(events.BuildReady(operation_id=build.id))


def observe_transfer(draft: Draft[Template], command: ObserveTransfer) -> None:
    asked, vm, report = transfer_for(draft.state), draft.state.vm, command.report
    if not (asked and report.answers(asked) and vm and vm.worker_id == command.worker_id):
        return
    build = draft.first
    if report.failure:
        draft.fail(report.failure)
    elif report.direction == "fetch":
        draft.emit(events.BuildFetched(operation_id=build.id))
    else:
        assert build.capture is not None
        layer = report.layer(family_of(build), build.id, vm.worker_id, build.capture, draft.now)
        costs = wire.CaptureResult(
            frozen_ms=build.capture.frozen_ms, stored_bytes=layer.stored_bytes
        )
        size, name = options_of(build).size, draft.state.name
        _add_version(draft, Captured(layer=layer, size=size, made_from=name, costs=costs))


def lose(draft: Draft[Template], command: Lose) -> None:
    """The build begins again on another worker, but fails in two cases.

    Only the lost worker had its upload. Or its capture has begun: a second one would have the same
    layer id, which is by then marked as garbage.
    """
    vm = draft.state.running_vm
    if vm is None or vm.worker_id != command.worker_id:
        return
    recipe = options_of(draft.first).recipe
    if (recipe and recipe.upload) or draft.first.stage in ("capture", "store"):
        draft.fail(Failure(Cause.WORKER_LOST, f"{command.why}; build it again"))
    else:
        draft.emit(events.BuildUnplaced(operation_id=draft.first.id))


def expire(draft: Draft[Template], command: Expire) -> None:
    """A sandbox's capture has a deadline of its own, in the sandbox's stream."""
    active = draft.state.active
    if active and (recipe := options_of(active).recipe):
        steps_s = recipe.timeout_s if active.stage == "worker" else 0
        if failure := command.overdue(active, draft.now, steps_s):
            draft.fail(failure)


def _add_version(draft: Draft[Template], captured: Captured) -> None:
    template, build = draft.state, draft.first
    options = options_of(build)
    snapshot = events.Snapshot(
        id=sibling_id(Kind.SNAPSHOT, build.id),
        tenant_id=template.tenant_id,
        kind="template",
        layer=captured.layer,
        size=captured.size,
        made_from=captured.made_from,
        created_at=draft.now,
        sandbox_id=options.sandbox_id,
        template=template.name,
        template_id=template.id,
        start=options.recipe.start if options.recipe else None,
        ready=options.recipe.ready if options.recipe else None,
    )
    draft.send(snapshot.id, Create(snapshot, build.id))
    pool_size = template.pool_size if options.pool_size is None else options.pool_size
    draft.emit(
        events.TemplateVersionAdded(snapshot.id, options.tags, pool_size, operation_id=build.id)
    )
    draft.succeed(
        wire.BuildResult(
            template=template.name,
            version=snapshot.id,
            frozen_ms=captured.costs.frozen_ms,
            stored_bytes=captured.costs.stored_bytes,
        )
    )


def _capture_id(build: Pending) -> str:
    """The id of the operation that captures the sandbox."""
    return numbered_id(Kind.OPERATION, build.id, 0)
