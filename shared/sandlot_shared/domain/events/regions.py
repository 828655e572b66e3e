"""The events with which a sandbox changes its region, and those of a replica's stream."""

from datetime import datetime

from msgspec import Struct

from sandlot_shared.domain.events.base import BaseEvent
from sandlot_shared.domain.events.values import Failure, Layer, Spec, VolumeLayer


class Stamp(Struct, frozen=True, order=True, array_like=True):
    """Orders what a sandbox's owners have said of it. No clock is compared."""

    ownership_epoch: int
    restore: int
    """Higher after each restore of the owner from a backup, which takes `version` back."""
    version: int


class Original(Struct, frozen=True, kw_only=True):
    """A sandbox, as its owner describes it to the region that keeps its replica."""

    region: str
    spec: Spec
    created_at: datetime
    placement_epoch: int
    timeout_used_s: float
    layer: Layer | None
    """Its newest stored state, in the owner's object store."""
    loss: Failure | None = None
    """Set if it was taken over in older state, and no caller has woken it since."""
    is_moving: bool = False
    wakes: bool = False
    """It is moving, and was running."""
    is_rescue: bool = False
    """An operator is moving it, so no quota holds it back."""


class SandboxMoved(BaseEvent, frozen=True, tag="sandbox.moved"):
    """From this event on it belongs to another region, where its history goes on."""

    region: str
    ownership_epoch: int
    offered_version: int
    wake_id: str | None = None


class SandboxRelinquished(BaseEvent, frozen=True, tag="sandbox.relinquished"):
    """Another region has come to own it while this one was lost. Its VM here ends."""

    region: str
    ownership_epoch: int
    snapshot_id: str | None = None
    """Keeps the stored state that the other region's replica did not have."""


class SandboxArrived(BaseEvent, frozen=True, kw_only=True, tag="sandbox.arrived"):
    """This region owns it now. With `loss`, it comes from a lost region, in older state."""

    sandbox_id: str
    tenant_id: str
    region: str
    from_region: str
    ownership_epoch: int
    placement_epoch: int
    version: int
    """This event's. It is above all that other regions have used, so no event's id repeats."""
    spec: Spec
    created_at: datetime
    timeout_used_s: float
    layer: Layer
    loss: Failure | None = None


class SandboxReplicated(BaseEvent, frozen=True, tag="sandbox.replicated"):
    """Another region has a copy of the state that it had at `saved_at`."""

    region: str
    layer_id: str
    saved_at: datetime | None


class SandboxReplicationFailed(BaseEvent, frozen=True, tag="sandbox.replication_failed"):
    """Its replica could not be brought up to date. That is tried again."""

    region: str
    failure: Failure


class ReplicaUpdated(BaseEvent, frozen=True, kw_only=True, tag="replica.updated"):
    """The owner of a sandbox has described it. Without `original`, no copy is kept here."""

    sandbox_id: str
    tenant_id: str
    stamp: Stamp
    original: Original | None


class ReplicaCopying(BaseEvent, frozen=True, tag="replica.copying"):
    """The snapshotter beside this worker copies the sandbox's newest state."""

    worker_id: str


class ReplicaStored(BaseEvent, frozen=True, tag="replica.stored"):
    """That state is in this region's object store."""

    layer: Layer


class VolumeCopied(BaseEvent, frozen=True, tag="copy.volume_stored"):
    """A replica's or a snapshot's copy has stored one of its volumes."""

    layer: VolumeLayer


RegionEvent = (
    SandboxMoved
    | SandboxRelinquished
    | SandboxArrived
    | SandboxReplicated
    | SandboxReplicationFailed
    | VolumeCopied
    | ReplicaUpdated
    | ReplicaCopying
    | ReplicaStored
)
