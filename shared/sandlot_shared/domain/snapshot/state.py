"""The state of a snapshot's stream, and how each event changes it."""

from datetime import datetime

import msgspec
from msgspec.structs import replace

from sandlot_shared.domain import copies, events
from sandlot_shared.domain.decider import LayerUse, Resource
from sandlot_shared.domain.events import CopyOptions, Snapshot
from sandlot_shared.domain.volume.state import describe_mounts
from sandlot_shared.protocol import wire


class SnapshotState(Resource, frozen=True, kw_only=True):
    snapshot: Snapshot | None = None
    """None until a copy has succeeded. It stays after the delete."""
    is_deleted: bool = False
    worker_id: str | None = None
    """The worker whose snapshotter makes the copy."""

    @property
    def usable(self) -> Snapshot | None:
        return None if self.is_deleted else self.snapshot

    @property
    def copy(self) -> CopyOptions | None:
        """The options of its copy, until that has ended."""
        options = self.operations[0].options if self.operations else None
        return options if isinstance(options, CopyOptions) else None

    @property
    def name(self) -> str | None:
        """A copy holds its name from its request on."""
        holder = self.copy or self.usable
        return holder.name if holder else None

    @property
    def subject(self) -> str:
        return (self.snapshot and self.snapshot.sandbox_id) or self.id

    @property
    def layer_uses(self) -> dict[str, LayerUse]:
        return copies.layer_uses(self, self.usable.layer if self.usable else None)


def evolve(state: SnapshotState | None, event: events.Event, at: datetime) -> SnapshotState:
    if isinstance(event, events.SnapshotRequested):
        return SnapshotState(id=event.snapshot_id, tenant_id=event.tenant_id, version=1)
    if state is None:
        assert isinstance(event, events.SnapshotCreated), "no other event opens the stream"
        state = SnapshotState(id=event.snapshot.id, tenant_id=event.snapshot.tenant_id)
    state = replace(state, version=state.version + 1)
    match event:
        case events.SnapshotCopying():
            return replace(state, worker_id=event.worker_id)
        case events.VolumeCopied():
            return copies.with_volume(state, event, at)
        case events.SnapshotCreated():
            return replace(state, snapshot=event.snapshot)
        case events.SnapshotDeleted():
            return replace(state, is_deleted=True)
        case events.OperationRequested():
            return state.with_requested(event, at)
        case events.OperationStarted():
            return state.with_first(started_at=at, stage="store")
        case events.OperationSucceeded() | events.OperationFailed() | events.OperationCanceled():
            return state.without(event.operation_id)
    raise ValueError(f"{event.type} does not belong in a snapshot's stream")


def describe_snapshot(snapshot: Snapshot) -> wire.SnapshotInfo:
    return wire.SnapshotInfo(
        id=snapshot.id,
        name=snapshot.name,
        kind=snapshot.kind,
        sandbox_id=snapshot.sandbox_id,
        template=snapshot.template or snapshot.made_from,
        stored_bytes=snapshot.layer.stored_bytes,
        memory=snapshot.layer.capture.memory,
        created_at=snapshot.created_at,
        expires_at=snapshot.expires_at,
        volumes=describe_mounts(snapshot.layer.volumes),
        **msgspec.structs.asdict(snapshot.size),
    )
