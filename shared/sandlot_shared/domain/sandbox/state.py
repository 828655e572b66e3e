"""The state that the events of one sandbox add up to."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from sandlot_shared.domain.decider import LayerUse, Resource
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import (
    CommitOptions,
    Failure,
    Layer,
    Mount,
    MoveOptions,
    NetworkOptions,
    ResizeOptions,
    RollbackOptions,
    Spec,
)
from sandlot_shared.domain.id_kinds import Kind, home_of, numbered_id
from sandlot_shared.domain.operations import Pending
from sandlot_shared.domain.ownership import Departure, ReplicaStatus
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.protocol.wire import NetworkPolicy, OperationKind, SandboxState

CAPTURING: tuple[OperationKind, ...] = ("suspend", "snapshot", "fork")
# How long a sandbox that we took from its worker may wait for another.
RESCUE_TIMEOUT_S = 3600
MAX_QUICK_RESTORES = 3


class Sandbox(Resource, frozen=True, kw_only=True):
    spec: Spec
    created_at: datetime
    state: SandboxState = "creating"
    failure: Failure | None = None
    failed_from: SandboxState | None = None
    newest_snapshot_id: str | None = None
    held: Failure | None = None
    """Why its worker has paused it, or its state is older than it was. This lasts until it runs
    again, also through a suspend."""
    worker_id: str | None = None
    """The worker of its last placement. It stays after the end, for orders that clean up."""
    epoch: int = 0
    goal: Phase = Phase.GONE
    goal_version: int = 0
    """The phase that its present order names. With `epoch`, this version ranks that order."""
    instance: str | None = None
    """The id of the operation that started its VM. After a failure, that VM's disk is left."""
    layer: Layer | None = None
    """The layer in which it is suspended. Otherwise, the parent of its next capture."""
    layer_size: Size | None = None
    """The size of the VM in that layer, if the sandbox may have another by now."""
    booted_layer_id: str | None = None
    """Set if its VM booted from this layer's disk, so a restore must not load the memory."""
    awake_since: datetime | None = None
    stopped_at: datetime | None = None
    """When it was last suspended, or failed."""
    timeout_used_s: float = 0
    timeout_fired_at: datetime | None = None
    checkpointed_at: datetime | None = None
    vm_started_at: datetime | None = None
    evicted_at: datetime | None = None
    """When we last asked to suspend it for its host's memory."""
    restored_at: tuple[datetime, ...] = ()
    """The times of its last few restores."""
    precopies: int = 0
    """How many pre-copies of its present VM were begun."""
    arrived_in: str | None = None
    ownership_epoch: int = 0
    """Each change of its region raises it. This is the number of its stay in this one."""
    departure: Departure | None = None
    """Set once another region owns it. To this one it is then as good as deleted."""
    wakes_after_move: bool = False
    """A move has suspended it while it ran."""
    replica: ReplicaStatus | None = None

    @property
    def region(self) -> str:
        return self.arrived_in or home_of(self.id)

    @property
    def loss(self) -> Failure | None:
        """Why its state is older than callers have seen, until it runs again."""
        return self.held if self.held and self.held.cause == Cause.REGION_LOST else None

    @property
    def moving_to(self) -> str | None:
        """The destination, while the active operation is a move."""
        options = self.active.options if self.active else None
        return options.region if isinstance(options, MoveOptions) else None

    @property
    def has_vm(self) -> bool:
        return self.state in ("running", "paused")

    @property
    def ending(self) -> bool:
        return self.state == "deleted" or any(each.kind == "delete" for each in self.operations)

    @property
    def queue_deadline(self) -> datetime | None:
        if not self.waiting:
            return None
        timeout_s = max(self.spec.queue_timeout_s, RESCUE_TIMEOUT_S * self.waiting.is_rescue)
        since = self.waiting.requeued_at or self.waiting.requested_at
        return since + timedelta(seconds=timeout_s)

    @property
    def is_lost(self) -> bool:
        cause = self.failure and self.failure.cause
        return self.state == "failed" and cause == Cause.WORKER_LOST

    @property
    def is_suspended_without_memory(self) -> bool:
        return self.state == "suspended" and not (self.layer and self.layer.capture.memory)

    @property
    def timeout_at(self) -> datetime | None:
        timeout_s = self.spec.timers.timeout_s
        if timeout_s is None or self.awake_since is None:
            return None
        return self.awake_since + timedelta(seconds=timeout_s - self.timeout_used_s)

    @property
    def reserved_on(self) -> str | None:
        """The worker whose capacity it takes."""
        starting = self.active is not None and self.starts_vm(self.active)
        return self.worker_id if self.has_vm or starting or self.state == "creating" else None

    @property
    def left_disk_on(self) -> str | None:
        """The worker that keeps the disk of a sandbox that has failed."""
        is_left = self.state == "failed" and self.instance and not self.is_lost
        return self.worker_id if is_left else None

    @property
    def has_disk(self) -> bool:
        """Its tenant's quota counts it. A worker reserves room only for a disk that can grow."""
        return bool(self.reserved_on or self.left_disk_on)

    @property
    def network(self) -> NetworkPolicy:
        """What its worker is to enforce now."""
        options = self.active.options if self.active else None
        return options.network if isinstance(options, NetworkOptions) else self.spec.network

    @property
    def coming_network(self) -> NetworkPolicy:
        """Its policy once the operations that are queued have succeeded."""
        queued = [e.options for e in self.operations if isinstance(e.options, NetworkOptions)]
        return queued[-1].network if queued else self.spec.network

    @property
    def family(self) -> str:
        return self.layer.family if self.layer else self.id

    @property
    def capturing(self) -> Pending | None:
        """The active operation, while its layer is being made or stored."""
        active = self.active
        is_unstored = active and active.stage in ("worker", "store")
        return active if active and active.kind in CAPTURING and is_unstored else None

    @property
    def precopying(self) -> Pending | None:
        """The active operation, if it is a drain's pre-copy."""
        return self.active if self.active and self.active.destination else None

    @property
    def transfers_on(self) -> str | None:
        """The worker whose snapshotter carries out its present transfer."""
        precopy = self.precopying
        return precopy.destination if precopy and precopy.stage == "fetch" else self.worker_id

    @property
    def default_checkpoint(self) -> Pending | None:
        """The active operation, if it is a checkpoint that no caller asked for."""
        active = self.active
        is_checkpoint = active and active.options.reason == "checkpoint"
        return active if is_checkpoint and self.spec.timers.checkpoint_is_default else None

    @property
    def writes_volumes(self) -> bool:
        """Whether it writes to one that another sandbox could come to write to."""
        return any(not (each.read_only or each.is_copy) for each in self.spec.volumes)

    @property
    def has_unsynced_volumes(self) -> bool:
        """Whether their last commit lacks writes that were only in the guest's memory."""
        is_unsynced = not all(each.is_synced for each in self.spec.volumes)
        return is_unsynced and not self.is_suspended_without_memory

    @property
    def volume_captures(self) -> dict[int, str]:
        """By drive, the ids for the volumes' layers that the active operation may make."""
        active, slots = self.active, []
        if self.capturing:
            slots = [n for n, each in enumerate(self.spec.volumes) if not each.read_only]
        elif active and active.stage in ("capture", "store"):
            slots = self.volumes_to_commit(active)
        return {slot: numbered_id(Kind.LAYER, self.operations[0].id, slot) for slot in slots}

    def volumes_to_commit(self, pending: Pending) -> list[int]:
        """The drives that a commit or a delete captures."""
        mounts, options = enumerate(self.spec.volumes), pending.options
        if isinstance(options, CommitOptions):
            return [n for n, e in mounts if e.volume_id == options.volume_id and not e.read_only]
        if pending.wants_commit and (self.has_vm or self.left_disk_on):
            return [n for n, e in mounts if not (e.read_only or e.is_copy)]
        return []

    def mounts_for(self, pending: Pending) -> tuple[Mount, ...]:
        """The volumes with which an operation starts its VM. Only a caller's rollback goes back."""
        options, mounts = pending.options, self.spec.volumes
        if not isinstance(options, RollbackOptions) or options.keep_volumes or pending.is_restore:
            return mounts
        earlier = options.origin.volumes
        reverted = (
            then if now.read_only else replace(now, layer=then.layer)
            for now, then in zip(mounts, earlier, strict=False)
        )
        return (*reverted, *mounts[len(earlier) :])

    @property
    def layer_uses(self) -> dict[str, LayerUse]:
        layers = [self.layer, *(each.origin for each in self.operations)]
        layers += [each.precopy.layer for each in self.operations if each.precopy]
        uses = [LayerUse.of(each) for each in layers if each]
        mounts = [mount for each in layers if each for mount in each.volumes]
        uses += LayerUse.of_mounts([*mounts, *self.spec.volumes * (self.state != "deleted")])
        for slot, layer_id in self.volume_captures.items():
            uses.insert(0, LayerUse(layer_id, self.spec.volumes[slot].family, stored=False))
        if capturing := self.capturing:
            uses.insert(0, LayerUse(capturing.layer_id, self.family, stored=False))
        return {use.id: use for use in uses}

    def size_after(self, pending: Pending | None) -> Size:
        """Its size once this operation has succeeded."""
        size = self.spec.size
        if pending is None:
            return size
        if isinstance(options := pending.options, ResizeOptions):
            return options.applied_to(size)
        if not (isinstance(options, RollbackOptions) and options.size):
            return size
        # Memory loads only at the size at which it was saved. A disk boots at any that holds it.
        if self.restores_memory(pending):
            return options.size
        return replace(size, disk_mib=max(size.disk_mib, options.size.disk_mib))

    def needs_room(self, pending: Pending) -> bool:
        """Whether the operation waits for placement."""
        if self.has_vm:
            return self.spec.size.at_least(self.size_after(pending)) != self.spec.size
        return self.starts_vm(pending)

    def starts_vm(self, pending: Pending) -> bool:
        if isinstance(pending.options, ResizeOptions):
            return not self.has_vm or pending.options.needs_boot(self.spec.size)
        return pending.kind in ("create", "rollback") or (
            pending.kind == "wake" and not self.has_vm
        )

    def restores_memory(self, pending: Pending) -> bool:
        """False if the operation's VM boots from a disk alone."""
        origin, options = self.origin_of(pending), pending.options
        if isinstance(options, ResizeOptions) and (
            options.needs_boot(self.spec.size) or self.state == "failed"
        ):
            return False
        if origin is None or not pending.wants_memory:
            return pending.wants_memory
        # A guest whose disk differs from what its memory knows of it would corrupt that disk.
        mounts = self.mounts_for(pending)[: len(origin.volumes)]
        fits = [(e.shape, e.layer) for e in mounts] == [(e.shape, e.layer) for e in origin.volumes]
        return origin.capture.memory and fits

    def origin_of(self, pending: Pending) -> Layer | None:
        """The layer from which an operation starts its VM."""
        if pending.kind in ("wake", "resize"):
            return self.layer if self.state == "suspended" else None
        return pending.origin
