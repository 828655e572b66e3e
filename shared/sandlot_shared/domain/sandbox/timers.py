"""What happens by the clock. Each moment follows from the state, so timers survive any restart."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from sandlot_shared.domain.built_ins import BOOT_SCRIPT_TIMEOUT_S, PREPARE_TIMEOUT_S
from sandlot_shared.domain.commands import Expire, Tick
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure, Options, SuspendOptions
from sandlot_shared.domain.operations import MAX_PENDING_OPERATIONS, Pending
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.capacity import built_in_template
from sandlot_shared.domain.sandbox.draft import SandboxDraft
from sandlot_shared.domain.sandbox.requests import request
from sandlot_shared.domain.sandbox.state import CAPTURING, Sandbox
from sandlot_shared.protocol.wire import DEFAULT_TEMPLATE

# Long enough for a worker to restart. After it, a delete succeeds without the worker's report.
DELETE_TIMEOUT_S = 15.0
# How long after a failed suspend or delete a timeout, or a shortage of memory, asks for the next.
_RETRY = timedelta(seconds=30)
# How long a default checkpoint may keep a caller's operation waiting.
_GIVE_WAY_AFTER = timedelta(seconds=5)


def due_at(sandbox: Sandbox) -> datetime | None:
    """When `Tick` next has something to do. Only the worker knows of idleness and changes."""
    timers = _timeout_due, _checkpoint_due, _giving_way_due, _eviction_due
    return min(filter(None, (due(sandbox) for due in timers)), default=None)


def tick(draft: SandboxDraft, command: Tick) -> None:
    sandbox, timers = draft.state, draft.state.spec.timers

    def has_come(moment: datetime | None) -> bool:
        return moment is not None and moment <= draft.now

    if has_come(_giving_way_due(sandbox)):
        why = Failure(Cause.CANCELED, "it gave way to the operations behind it")
        draft.cancel(draft.first.id, why)
    idle = timers.idle_timeout_s is not None and command.idle_s >= timers.idle_timeout_s
    if has_come(_timeout_due(sandbox)):
        options = _timeout_options(sandbox)
        due = commands.Request(timers.on_timeout, command.operation_id, None, options)
    elif idle and sandbox.has_vm and not sandbox.operations:
        due = commands.Request(timers.on_idle, command.operation_id, None, Options(reason="idle"))
    elif has_come(_checkpoint_due(sandbox)):
        due = commands.Request("snapshot", command.operation_id, None, Options(reason="checkpoint"))
    else:
        evict_if_due(draft, command.operation_id)
        return
    request(draft, due)


def evict_if_due(draft: SandboxDraft, operation_id: str) -> None:
    """Suspend a sandbox that is held for memory, since a frozen VM frees none."""
    if (due := _eviction_due(draft.state)) and due <= draft.now:
        request(draft, commands.Request("suspend", operation_id, None, Options(reason="pressure")))


def default_checkpoint_interval(sandbox: Sandbox) -> timedelta | None:
    """How long a change may stay unsaved, if the sandbox gets default checkpoints now."""
    timers = sandbox.spec.timers
    if timers.checkpoint_is_default and timers.checkpoint_every_s and sandbox.has_vm:
        return timedelta(seconds=timers.checkpoint_every_s)
    return None


def checkpoint(draft: SandboxDraft, command: commands.Checkpoint) -> None:
    sandbox, options = draft.state, Options(reason="checkpoint")
    if default_checkpoint_interval(sandbox) and not sandbox.operations:
        request(draft, commands.Request("snapshot", command.operation_id, None, options))


def expire(draft: SandboxDraft, command: Expire) -> None:
    """A fork's children have deadlines of their own."""
    active = draft.state.active
    if active is None or active.stage == "children":
        return
    only_destroys = active.kind == "delete" and active.stage == "worker"
    if only_destroys:
        command = replace(command, timeout_s=min(command.timeout_s, DELETE_TIMEOUT_S))
    if failure := command.overdue(active, draft.now, _extra_time_s(draft.state, active)):
        if only_destroys and active.options.reason != "idle":
            draft.finish_delete()
        else:
            draft.fail(failure)


def _extra_time_s(sandbox: Sandbox, active: Pending) -> float:
    """What a start may take beyond any operation's limit: for a build, or for a boot script."""
    if active.kind == "create" and sandbox.spec.recipe:
        return sandbox.spec.recipe.timeout_s
    if active.kind == "create" and built_in_template(sandbox.spec) not in (None, DEFAULT_TEMPLATE):
        return PREPARE_TIMEOUT_S + BOOT_SCRIPT_TIMEOUT_S
    return 0 if sandbox.restores_memory(active) else BOOT_SCRIPT_TIMEOUT_S


def _timeout_options(sandbox: Sandbox) -> Options:
    """Only a guest that syncs can do without its memory, so a paused one or a retry keeps it."""
    timers = sandbox.spec.timers
    may_sync = sandbox.state == "running" and sandbox.timeout_fired_at is None
    if timers.on_timeout == "suspend" and may_sync and not timers.timeout_keeps_memory:
        return SuspendOptions(reason="timeout", memory=False)
    return Options(reason="timeout")


def _timeout_due(sandbox: Sandbox) -> datetime | None:
    if sandbox.timeout_at is None or sandbox.ending:
        return None
    queued = any(each.options.reason == "timeout" for each in sandbox.operations)
    is_full = len(sandbox.operations) >= MAX_PENDING_OPERATIONS
    if sandbox.spec.timers.on_timeout != "delete" and (queued or is_full):
        return None
    return sandbox.timeout_fired_at + _RETRY if sandbox.timeout_fired_at else sandbox.timeout_at


def _checkpoint_due(sandbox: Sandbox) -> datetime | None:
    """Only for an interval that the caller has set."""
    timers = sandbox.spec.timers
    every_s = None if timers.checkpoint_is_default else timers.checkpoint_every_s
    if every_s is None or sandbox.state != "running" or sandbox.operations:
        return None
    # `awake_since` is the second choice, since each new timeout resets it. It serves for a sandbox
    # that was stored before `vm_started_at` existed.
    started_at = sandbox.vm_started_at or sandbox.awake_since
    return max(filter(None, (started_at, sandbox.checkpointed_at))) + timedelta(seconds=every_s)


def _giving_way_due(sandbox: Sandbox) -> datetime | None:
    """A checkpoint does not give way to another capture, which would store the same bytes."""
    if not sandbox.default_checkpoint:
        return None
    captures = (*CAPTURING, "commit")
    behind = (each.requested_at for each in sandbox.operations if each.kind not in captures)
    since = min(behind, default=None)
    return since and since + _GIVE_WAY_AFTER


def _eviction_due(sandbox: Sandbox) -> datetime | None:
    is_for_memory = sandbox.held and sandbox.held.cause == Cause.HOST_OUT_OF_MEMORY
    if not is_for_memory or sandbox.state != "paused" or sandbox.operations:
        return None
    return sandbox.evicted_at + _RETRY if sandbox.evicted_at else sandbox.created_at
