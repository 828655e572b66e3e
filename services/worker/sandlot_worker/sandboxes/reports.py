"""Puts what came of an order into a report."""

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.events import Failure
from sandlot_shared.protocol.messages import Order, Phase, Report
from sandlot_shared.runtime import telemetry
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.restorer import LayerMissing
from sandlot_worker.microvm.volumes.mounting import VolumeMissing
from sandlot_worker.sandboxes.instances import Instances, Saved

_MAX_MESSAGE_LENGTH = 4000

_Error = Failed | LayerMissing | VolumeMissing
Outcome = Saved | _Error | None


def report_on(
    order: Order, outcome: Outcome, instances: Instances, earlier: Report | None, is_fenced: bool
) -> Report:
    machine = instances.get(order.instance)
    saved = outcome if isinstance(outcome, Saved) else Saved()
    failure = _failure(outcome) if isinstance(outcome, Exception) else None
    if order.goal == Phase.GONE and not instances:
        phase = Phase.GONE
    elif machine is None or machine.ended.done():
        phase = Phase.STOPPED
        if not (order.captures_volumes and not order.capture and failure):
            failure = _why_stopped(order, machine, earlier, failure)
    elif order.goal == Phase.FROZEN and isinstance(outcome, Saved):
        phase = Phase.FROZEN
    else:
        only_fenced = is_fenced and order.goal == Phase.RUNNING and not machine.held
        phase = Phase.PAUSED if machine.paused and not only_fenced else Phase.RUNNING
    return Report(
        sandbox_id=order.sandbox_id,
        epoch=order.epoch,
        version=order.version,
        phase=phase,
        instance=order.instance,
        failure=failure,
        source=machine.source if machine else None,
        capture=saved.capture,
        volume_layers=saved.volume_layers,
        is_synced=saved.is_synced,
        held=machine.held if machine and phase in (Phase.PAUSED, Phase.FROZEN) else None,
        lacks_layer=isinstance(outcome, LayerMissing | VolumeMissing),
        lacks_volume_layer=outcome.layer_id if isinstance(outcome, VolumeMissing) else None,
        traceparent=telemetry.traceparent() or order.traceparent,
    )


def saved_in(report: Report) -> Saved | None:
    if report.capture is None and report.volume_layers is None:
        return None
    return Saved(report.capture, report.volume_layers, report.is_synced)


def _why_stopped(
    order: Order, machine: Machine | None, earlier: Report | None, failure: Failure | None
) -> Failure | None:
    known = earlier and (earlier.phase, earlier.instance) == (Phase.STOPPED, order.instance)
    if earlier and known and not earlier.lacks_layer:
        # Keep the first reason. A restarted worker no longer knows why the VM ended.
        return earlier.failure
    return _failure(machine.ended.result()) if machine else failure


def _failure(error: _Error) -> Failure:
    """Makes the message safe to store. It may quote the guest, and PostgreSQL rejects NUL."""
    if not isinstance(error, Failed):
        return Failure(Cause.WORKER_ERROR, "the snapshot left the worker's cache before its use")
    text = error.message[-_MAX_MESSAGE_LENGTH:].replace("\0", "")
    return Failure(error.cause, text.encode(errors="replace").decode())
