"""How each event changes a sandbox."""

from datetime import datetime
from typing import Any, assert_never

from msgspec.structs import replace

from sandlot_shared import events
from sandlot_shared.lifecycle.state import Pending, Sandbox
from sandlot_shared.messages import Phase
from sandlot_shared.wire import OperationKind, SandboxState

# A snapshot, a fork or a new network policy leaves the sandbox in the phase that it is in.
GOAL_OF_OPERATION: dict[OperationKind, Phase] = {
    "create": Phase.RUNNING,
    "pause": Phase.PAUSED,
    "suspend": Phase.FROZEN,
    "wake": Phase.RUNNING,
    "rollback": Phase.RUNNING,
    "delete": Phase.GONE,
}

PHASE_OF_STATE: dict[SandboxState, Phase] = {
    "creating": Phase.GONE,
    "running": Phase.RUNNING,
    "paused": Phase.PAUSED,
    "suspended": Phase.GONE,
    "failed": Phase.STOPPED,
    "deleted": Phase.GONE,
}


def evolve(sandbox: Sandbox | None, event: events.Event, at: datetime) -> Sandbox:
    if isinstance(event, events.SandboxRequested):
        return Sandbox(
            id=event.sandbox_id,
            tenant_id=event.tenant_id,
            spec=event.spec,
            created_at=at,
            version=1,
        )
    assert sandbox is not None, "a stream opens with sandbox.requested"
    sandbox = replace(sandbox, version=sandbox.version + 1)
    match event:
        case events.SandboxPlaced():
            instance = sandbox.instance if event.worker_id == sandbox.worker_id else None
            return replace(sandbox, worker_id=event.worker_id, epoch=event.epoch, instance=instance)
        case events.SandboxUnplaced():
            first, *later = sandbox.operations
            first = replace(first, started_at=None, stage="worker", fetches=0, requeued_at=at)
            first = replace(first, requeues=first.requeues + 1)
            unplaced = replace(sandbox, worker_id=None, epoch=event.epoch)
            return _order_state(replace(unplaced, operations=(first, *later)))
        case events.SandboxCreated():
            created = _with_new_vm(sandbox, at)
            return _order_state(created) if created.layer else created
        case events.SandboxWoken(source=None):
            return replace(sandbox, state="running")
        case events.SandboxWoken() | events.SandboxRolledBack() | events.SandboxRestored():
            # The new order lets the worker open its gate, and drop the instance that is replaced.
            return _order_state(_with_new_vm(sandbox, at))
        case events.SandboxPaused():
            return replace(sandbox, state="paused")
        case events.SandboxUpdated():
            return _updated(sandbox, event, at)
        case events.SandboxNetworkChanged():
            return replace(sandbox, spec=replace(sandbox.spec, network=event.network))
        case events.SandboxCaptured():
            return _advance(sandbox, at, stage="store", capture=event.capture)
        case events.SandboxStored():
            return _order_state(_advance(replace(sandbox, layer=event.layer), at, stage="children"))
        case events.SandboxFetching():
            return _advance(sandbox, at, stage="fetch", fetches=sandbox.operations[0].fetches + 1)
        case events.SandboxFetched():
            return replace(_advance(sandbox, at, stage="worker"), goal_version=sandbox.version)
        case events.SandboxSuspended():
            return _order_state(
                replace(_stop_timeout(sandbox, at), state="suspended", instance=None)
            )
        case events.SandboxFailed():
            failed = replace(_stop_timeout(sandbox, at), state="failed", failure=event.failure)
            newest = event.newest_snapshot_id
            return _order_state(
                replace(failed, failed_from=sandbox.state, newest_snapshot_id=newest)
            )
        case events.SandboxRecovered():
            back = replace(sandbox, state=sandbox.failed_from or "running", awake_since=at)
            return _order_state(replace(back, failure=None, newest_snapshot_id=None))
        case events.SandboxDeleted():
            gone = replace(sandbox, state="deleted", instance=None, layer=None, awake_since=None)
            return gone if gone.goal == Phase.GONE else _order_state(gone)
        case events.SnapshotCreated():
            return replace(sandbox, snapshots=(*sandbox.snapshots, event.snapshot))
        case events.SnapshotDeleted():
            kept = tuple(each for each in sandbox.snapshots if each.id != event.snapshot_id)
            return replace(sandbox, snapshots=kept)
        case events.TemplateChanged():
            changed = tuple(_changed(each, event, at) for each in sandbox.snapshots)
            return replace(sandbox, snapshots=changed)
        case events.OperationRequested():
            return _requested(sandbox, event, at)
        case events.OperationStarted():
            return _started(sandbox, at)
        case events.OperationSucceeded() | events.OperationCanceled():
            return _without(sandbox, event.operation_id)
        case events.OperationFailed():
            # The worker may yet carry out the failed order: a higher one takes it back.
            rest = _without(sandbox, event.operation_id)
            return _order_state(rest) if sandbox.active else rest
        case _:
            assert_never(event)


def _requested(sandbox: Sandbox, event: events.OperationRequested, at: datetime) -> Sandbox:
    pending = Pending(event.operation_id, event.kind, at, event.traceparent, event.options)
    if event.options.reason == "timeout":
        sandbox = replace(sandbox, timeout_fired_at=at)
    elif event.options.reason == "checkpoint":
        sandbox = replace(sandbox, checkpointed_at=at)
    return replace(sandbox, operations=(*sandbox.operations, pending))


def _started(sandbox: Sandbox, at: datetime) -> Sandbox:
    kind = sandbox.operations[0].kind
    if kind == "fork" and sandbox.state == "suspended":
        return _advance(sandbox, at, stage="children")
    if foreign := sandbox.operations[0].options.foreign:
        return _advance(sandbox, at, stage="store", capture=foreign.layer.capture)
    goal = GOAL_OF_OPERATION.get(kind, PHASE_OF_STATE[sandbox.state])
    return replace(_advance(sandbox, at), goal=goal, goal_version=sandbox.version)


def _advance(sandbox: Sandbox, at: datetime, **changes: Any) -> Sandbox:
    first, *rest = sandbox.operations
    return replace(sandbox, operations=(replace(first, started_at=at, **changes), *rest))


def _with_new_vm(sandbox: Sandbox, at: datetime) -> Sandbox:
    starter = sandbox.operations[0]
    return replace(
        sandbox,
        state="running",
        failure=None,
        newest_snapshot_id=None,
        instance=starter.id,
        layer=sandbox.origin_of(starter) or sandbox.layer,
        awake_since=sandbox.awake_since or at,
    )


def _stop_timeout(sandbox: Sandbox, at: datetime) -> Sandbox:
    """If it has run out, the next wake gets all of it again."""
    used_s = sandbox.timeout_used_s + (at - (sandbox.awake_since or at)).total_seconds()
    if sandbox.timeout_at is None or sandbox.timeout_at <= at:
        used_s = 0
    return replace(
        sandbox, awake_since=None, stopped_at=at, timeout_used_s=used_s, timeout_fired_at=None
    )


def _updated(sandbox: Sandbox, event: events.SandboxUpdated, at: datetime) -> Sandbox:
    spec = replace(
        sandbox.spec, metadata=event.metadata, timers=event.timers, public_ports=event.public_ports
    )
    if event.restarts_timeout:
        awake_since = sandbox.awake_since and at
        sandbox = replace(sandbox, awake_since=awake_since, timeout_used_s=0, timeout_fired_at=None)
    return replace(sandbox, spec=spec)


def _changed(
    version: events.Snapshot, event: events.TemplateChanged, at: datetime
) -> events.Snapshot:
    if version.id != event.snapshot_id:
        return version
    tagged_at = version.tagged_at | ({event.tag: at} if event.tag else {})
    if event.tag and event.untags:
        del tagged_at[event.tag]
    return replace(version, tagged_at=tagged_at, pool_size=event.pool_size)


def _without(sandbox: Sandbox, operation_id: str) -> Sandbox:
    rest = tuple(pending for pending in sandbox.operations if pending.id != operation_id)
    return replace(sandbox, operations=rest)


def _order_state(sandbox: Sandbox) -> Sandbox:
    """A new order, for the recorded state."""
    return replace(sandbox, goal=PHASE_OF_STATE[sandbox.state], goal_version=sandbox.version)
