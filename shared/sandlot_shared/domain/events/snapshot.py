"""The events of a snapshot's stream."""

from sandlot_shared.domain.events.base import BaseEvent
from sandlot_shared.domain.events.values import Snapshot


class SnapshotRequested(BaseEvent, frozen=True, tag="snapshot.requested"):
    """A copy from another region is accepted. It opens the copy's history."""

    snapshot_id: str
    tenant_id: str


class SnapshotCopying(BaseEvent, frozen=True, tag="snapshot.copying"):
    """The snapshotter beside this worker copies it."""

    worker_id: str


class SnapshotCreated(BaseEvent, frozen=True, tag="snapshot.created"):
    """It is stored, and sandboxes can start from it."""

    schema_version = 2

    snapshot: Snapshot


class SnapshotDeleted(BaseEvent, frozen=True, tag="snapshot.deleted"):
    """It was deleted, has expired, or was a checkpoint too many."""

    snapshot_id: str


SnapshotEvent = SnapshotRequested | SnapshotCopying | SnapshotCreated | SnapshotDeleted
