"""How each event changes a sandbox."""

from datetime import datetime

from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.ownership import Departure, ReplicaStatus
from sandlot_shared.domain.sandbox.state import MAX_QUICK_RESTORES, Sandbox
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.protocol.wire import OperationKind, SandboxState

# A snapshot, a fork or a new network policy leaves the sandbox in the phase that it is in.
GOAL_OF_OPERATION: dict[OperationKind, Phase] = {
    "create": Phase.RUNNING,
    "pause": Phase.PAUSED,
    "suspend": Phase.FROZEN,
    "wake": Phase.RUNNING,
    "rollback": Phase.RUNNING,
    "resize": Phase.RUNNING,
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
    if isinstance(event, events.SandboxArrived):
        return _arrived(event, at)
    assert sandbox is not None, "a stream opens with sandbox.requested or sandbox.arrived"
    sandbox = replace(sandbox, version=sandbox.version + 1)
    match event:
        case events.SandboxPlaced():
            instance = sandbox.instance if event.worker_id == sandbox.worker_id else None
            return replace(sandbox, worker_id=event.worker_id, epoch=event.epoch, instance=instance)
        case events.SandboxUnplaced():
            requeues = sandbox.operations[0].requeues + 1
            # It keeps the worker that has its disk, or that worker would be told to drop the disk.
            unplaced = replace(sandbox, worker_id=sandbox.left_disk_on, epoch=event.epoch)
            return _order_state(unplaced).with_first(
                started_at=None, stage="worker", fetches=0, requeued_at=at, requeues=requeues
            )
        case events.SandboxCreated():
            created = _with_new_vm(sandbox, at)
            return _order_state(created) if created.layer else created
        case events.SandboxWoken(source=None):
            return replace(sandbox, state="running", held=None)
        case events.SandboxWoken() | events.SandboxRolledBack():
            # The new order lets the worker admit calls, and drop the instance that is replaced.
            return _order_state(_with_new_vm(sandbox, at))
        case events.SandboxRestored():
            moments = (*sandbox.restored_at, at)[-MAX_QUICK_RESTORES:]
            return _order_state(replace(_with_new_vm(sandbox, at), restored_at=moments))
        case events.SandboxResized():
            spec, layer_size = replace(sandbox.spec, size=event.size), sandbox.layer_size
            return replace(sandbox, spec=spec, layer_size=layer_size or event.previous)
        case events.SandboxPaused():
            return replace(sandbox, state="paused")
        case events.SandboxHeld():
            held = replace(sandbox, state="paused", held=event.failure, evicted_at=None)
            # A new order would ask for the capture again. One follows anyway once it is stored.
            return held if held.capturing else _order_state(held)
        case events.SandboxUpdated():
            return _updated(sandbox, event, at)
        case events.SandboxNetworkChanged():
            return replace(sandbox, spec=replace(sandbox.spec, network=event.network))
        case events.SandboxCaptured():
            return sandbox.with_first(started_at=at, stage="store", capture=event.capture)
        case events.SandboxStored():
            return _stored(sandbox, event, at)
        case events.SandboxFetching():
            return sandbox.with_first(
                started_at=at,
                stage="fetch",
                fetches=sandbox.operations[0].fetches + 1,
                fetching_volume=event.volume_layer_id,
            )
        case events.SandboxVolumesCaptured():
            return sandbox.with_first(
                started_at=at,
                stage="store",
                unstored_volumes=event.layer_ids,
                is_synced=event.is_synced,
            )
        case events.SandboxVolumeStored():
            active = sandbox.operations[0]
            return sandbox.with_first(
                started_at=at,
                unstored_volumes=active.unstored_volumes[1:],
                stored_volumes=(*active.stored_volumes, event.layer),
            )
        case events.SandboxVolumesChanged():
            return _volumes_changed(sandbox, event, at)
        case events.SandboxFetched():
            return replace(
                sandbox.with_first(started_at=at, stage="worker"), goal_version=sandbox.version
            )
        case events.SandboxSuspended():
            if sandbox.state == "running" and sandbox.operations[0].options.reason == "move":
                sandbox = replace(sandbox, wakes_after_move=True)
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
            return _gone(sandbox)
        case events.SandboxMoved():
            to = Departure(
                event.region, event.ownership_epoch, event.offered_version, event.wake_id
            )
            return replace(_gone(sandbox), departure=to)
        case events.SandboxRelinquished():
            return replace(_gone(sandbox), departure=Departure(event.region, event.ownership_epoch))
        case events.SandboxReplicated():
            status = ReplicaStatus(event.region, event.layer_id, event.saved_at)
            return replace(sandbox, replica=status)
        case events.SandboxReplicationFailed():
            status = sandbox.replica or ReplicaStatus(event.region)
            return replace(sandbox, replica=replace(status, failure=event.failure))
        case events.OperationRequested():
            return _requested(sandbox, event, at)
        case events.OperationStarted():
            return _started(sandbox, at)
        case events.OperationCanceled() if _gives_way(sandbox, event.operation_id):
            return _order_state(sandbox.without(event.operation_id))
        case events.OperationSucceeded() | events.OperationCanceled():
            return sandbox.without(event.operation_id)
        case events.OperationFailed():
            # The worker may yet carry out the failed order: a higher one takes it back.
            rest = sandbox.without(event.operation_id)
            return _order_state(rest) if sandbox.active else rest
    raise ValueError(f"{event.type} does not belong in a sandbox's stream")


def _arrived(event: events.SandboxArrived, at: datetime) -> Sandbox:
    """The event holds the whole state, so nothing of an earlier stay in this region counts."""
    return Sandbox(
        id=event.sandbox_id,
        tenant_id=event.tenant_id,
        version=event.version,
        spec=event.spec,
        created_at=event.created_at,
        state="suspended",
        held=event.loss,
        epoch=event.placement_epoch,
        layer=event.layer,
        stopped_at=at,
        timeout_used_s=event.timeout_used_s,
        checkpointed_at=at,
        arrived_in=event.region,
        ownership_epoch=event.ownership_epoch,
    )


def _gone(sandbox: Sandbox) -> Sandbox:
    gone = replace(sandbox, state="deleted", instance=None, layer=None, awake_since=None)
    gone = replace(gone, held=None, replica=None)
    return gone if gone.goal == Phase.GONE else _order_state(gone)


def _gives_way(sandbox: Sandbox, operation_id: str) -> bool:
    """Of running operations, only these two are canceled with no delete to follow them."""
    running = sandbox.default_checkpoint or sandbox.precopying
    return running is not None and running.id == operation_id


def _requested(sandbox: Sandbox, event: events.OperationRequested, at: datetime) -> Sandbox:
    if event.options.reason in ("move", "resize", "resize_failed", "rollback"):
        return _ahead_of_the_queue(sandbox, event, at)
    if event.options.reason == "timeout":
        sandbox = replace(sandbox, timeout_fired_at=at)
    elif event.options.reason == "checkpoint":
        sandbox = replace(sandbox, checkpointed_at=at)
    elif event.options.reason == "pressure":
        sandbox = replace(sandbox, evicted_at=at)
    elif event.options.reason == "drain" and event.kind == "snapshot":
        sandbox = replace(sandbox, precopies=sandbox.precopies + 1)
    return sandbox.with_requested(event, at)


def _ahead_of_the_queue(
    sandbox: Sandbox, event: events.OperationRequested, at: datetime
) -> Sandbox:
    """For the step that a move, a resize or a rollback begins with, and a wake after a failure."""
    if event.kind in ("suspend", "commit"):
        sandbox = sandbox.with_first(requeues=1, requeued_at=at)
    *rest, new = sandbox.with_requested(event, at).operations
    return replace(sandbox, operations=(new, *rest), wakes_after_move=False)


def _started(sandbox: Sandbox, at: datetime) -> Sandbox:
    kind = sandbox.operations[0].kind
    if kind == "move":
        moving = sandbox.with_first(started_at=at, stage="region")
        keeps_replica = moving.moving_to == sandbox.spec.replica_region
        return moving if keeps_replica else replace(moving, replica=None)
    if kind == "fork" and sandbox.state == "suspended":
        return sandbox.with_first(started_at=at, stage="children")
    goal = GOAL_OF_OPERATION.get(kind, PHASE_OF_STATE[sandbox.state])
    if sandbox.volumes_to_commit(sandbox.operations[0]):
        sandbox = sandbox.with_first(stage="capture")
        if kind == "delete":
            # The VM must not write after its last commit, and must go on if that fails.
            goal = Phase.FROZEN if sandbox.has_vm else Phase.STOPPED
    return replace(sandbox.with_first(started_at=at), goal=goal, goal_version=sandbox.version)


def _volumes_changed(
    sandbox: Sandbox, event: events.SandboxVolumesChanged, at: datetime
) -> Sandbox:
    """The new order tells the worker the parents of the volumes' next captures."""
    sandbox = _order_state(replace(sandbox, spec=replace(sandbox.spec, volumes=event.volumes)))
    if sandbox.operations[0].kind == "delete":
        return replace(sandbox.with_first(started_at=at, stage="worker"), goal=Phase.GONE)
    return sandbox


def _with_new_vm(sandbox: Sandbox, at: datetime) -> Sandbox:
    starter = sandbox.operations[0]
    if origin := sandbox.origin_of(starter):
        booted_id = None if sandbox.restores_memory(starter) else origin.id
        sandbox = replace(sandbox, booted_layer_id=booted_id)
    if isinstance(starter.options, events.RollbackOptions):
        sandbox = replace(sandbox, layer_size=starter.options.size)
    return replace(
        sandbox,
        state="running",
        failure=None,
        newest_snapshot_id=None,
        held=None,
        vm_started_at=at,
        precopies=0,
        instance=starter.id,
        layer=origin or sandbox.layer,
        awake_since=sandbox.awake_since or at,
    )


def _stored(sandbox: Sandbox, event: events.SandboxStored, at: datetime) -> Sandbox:
    """If the VM has ended meanwhile, a restore that is queued goes to this newer state."""
    spec = replace(sandbox.spec, volumes=event.layer.volumes)
    sandbox = _order_state(replace(sandbox, layer=event.layer, layer_size=None, spec=spec))
    if snapshot_id := event.newest_snapshot_id:
        newest = events.RollbackOptions(
            reason="worker_lost", origin=event.layer, snapshot_id=snapshot_id
        )
        operations = (replace(e, options=newest) if e.is_restore else e for e in sandbox.operations)
        sandbox = replace(sandbox, newest_snapshot_id=snapshot_id, operations=tuple(operations))
    return sandbox.with_first(started_at=at, stage="children")


def _stop_timeout(sandbox: Sandbox, at: datetime) -> Sandbox:
    """Stops the clock of `timeout_s`. If that has run out, the next wake gets all of it again."""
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
    if event.replica_region != spec.replica_region:
        spec = replace(spec, replica_region=event.replica_region)
        sandbox = replace(sandbox, replica=None)
    if event.restarts_timeout:
        awake_since = sandbox.awake_since and at
        sandbox = replace(sandbox, awake_since=awake_since, timeout_used_s=0, timeout_fired_at=None)
    return replace(sandbox, spec=spec)


def _order_state(sandbox: Sandbox) -> Sandbox:
    """Gives the sandbox a new, higher order, which names the phase of its recorded state."""
    return replace(sandbox, goal=PHASE_OF_STATE[sandbox.state], goal_version=sandbox.version)
