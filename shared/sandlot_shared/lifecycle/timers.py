"""What happens by the clock. Each moment follows from the state, so timers survive any restart."""

from datetime import datetime, timedelta

from sandlot_shared import events
from sandlot_shared.errors import Cause
from sandlot_shared.events import Failure, Options
from sandlot_shared.lifecycle import commands
from sandlot_shared.lifecycle.draft import Draft
from sandlot_shared.lifecycle.requests import MAX_PENDING_OPERATIONS, request
from sandlot_shared.lifecycle.state import Sandbox

# A delete outlasts a worker's restart, and then frees the capacity without the worker's word.
DELETE_TIMEOUT_S = 15.0
# For a timeout whose suspend failed.
_RETRY = timedelta(seconds=30)


def due_at(sandbox: Sandbox) -> datetime | None:
    """When `Tick` next has something to do. Idleness aside, which only the worker knows."""
    expiries = (snapshot.expires_at for snapshot in sandbox.snapshots)
    moments = (_timeout_due(sandbox), _checkpoint_due(sandbox), *expiries)
    return min(filter(None, moments), default=None)


def tick(draft: Draft, command: commands.Tick) -> None:
    sandbox, timers = draft.sandbox, draft.sandbox.spec.timers

    def has_come(moment: datetime | None) -> bool:
        return moment is not None and moment <= draft.now

    for snapshot in sandbox.snapshots:
        if has_come(snapshot.expires_at):
            draft.emit(events.SnapshotDeleted(snapshot.id))
    idle = timers.idle_timeout_s is not None and command.idle_s >= timers.idle_timeout_s
    if has_come(_timeout_due(sandbox)):
        due = commands.Request(
            timers.on_timeout, command.operation_id, None, Options(reason="timeout")
        )
    elif idle and sandbox.has_vm and not sandbox.operations:
        due = commands.Request(timers.on_idle, command.operation_id, None, Options(reason="idle"))
    elif has_come(_checkpoint_due(sandbox)):
        due = commands.Request("snapshot", command.operation_id, None, Options(reason="checkpoint"))
    else:
        return
    request(draft, due)


def expire(draft: Draft, command: commands.Expire) -> None:
    """A fork's children have deadlines of their own."""
    active = draft.sandbox.active
    if active is None or active.started_at is None or active.stage == "children":
        return
    timeout_s, who = command.timeout_s, "worker"
    if active.kind == "delete":
        timeout_s = min(timeout_s, DELETE_TIMEOUT_S)
    elif active.kind == "create" and (recipe := draft.sandbox.spec.recipe):
        timeout_s += recipe.timeout_s
    elif active.stage != "worker":
        timeout_s, who = command.transfer_timeout_s, "snapshotter"
    if draft.now < active.started_at + timedelta(seconds=timeout_s):
        return
    if active.kind == "delete" and active.options.reason != "idle":
        draft.finish_delete()
    else:
        message = f"the {who} did not finish its part of the {active.kind} within {timeout_s:g} s"
        draft.fail(Failure(Cause.TIMED_OUT, message))


def _timeout_due(sandbox: Sandbox) -> datetime | None:
    if sandbox.timeout_at is None or sandbox.ending:
        return None
    if sandbox.spec.timers.on_timeout == "delete":
        return sandbox.timeout_at
    queued = any(each.options.reason == "timeout" for each in sandbox.operations)
    if queued or len(sandbox.operations) >= MAX_PENDING_OPERATIONS:
        return None
    return sandbox.timeout_fired_at + _RETRY if sandbox.timeout_fired_at else sandbox.timeout_at


def _checkpoint_due(sandbox: Sandbox) -> datetime | None:
    every_s = sandbox.spec.timers.checkpoint_every_s
    if every_s is None or sandbox.state != "running" or sandbox.operations:
        return None
    last = max(filter(None, (sandbox.awake_since, sandbox.checkpointed_at)))
    return last + timedelta(seconds=every_s)
