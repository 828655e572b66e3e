"""The state of a replica's stream, and how each event changes it."""

from datetime import datetime

from msgspec.structs import replace

from sandlot_shared.domain import copies, events
from sandlot_shared.domain.decider import LayerUse, Resource
from sandlot_shared.domain.events import CopyOptions, Failure, Original, Stamp
from sandlot_shared.domain.id_kinds import Kind, sibling_id
from sandlot_shared.domain.ownership import Holding


class Replica(Resource, frozen=True, kw_only=True):
    stamp: Stamp
    """Of the newest offer. It stays when the replica is dropped, to keep older offers out."""
    original: Original | None = None
    copy: copies.Copy | None = None
    """The newest whole copy. It may be of an older layer than the original's."""
    worker_id: str | None = None
    tried_for: Stamp | None = None
    """The offer for which the last copy was begun."""
    failure: Failure | None = None

    @property
    def sandbox_id(self) -> str:
        return sibling_id(Kind.SANDBOX, self.id)

    @property
    def is_current(self) -> bool:
        if self.original is None or self.operations:
            return False
        return self.original.layer == (self.copy.source if self.copy else None)

    @property
    def layer_uses(self) -> dict[str, LayerUse]:
        return copies.layer_uses(self, self.copy.layer if self.copy else None, self.copy)


def replica_id_of(sandbox_id: str) -> str:
    return sibling_id(Kind.REPLICA, sandbox_id)


def holding_of(replica: Replica | None) -> Holding:
    if replica is None or replica.original is None:
        return Holding()
    source = replica.copy.source if replica.copy else None
    return Holding(
        stamp=replica.stamp,
        layer_id=source.id if source else None,
        saved_at=source.stored_at if source else None,
        is_current=replica.is_current,
        failure=replica.failure if replica.tried_for == replica.stamp else None,
    )


def evolve(replica: Replica | None, event: events.Event, at: datetime) -> Replica:
    if replica is None:
        assert isinstance(event, events.ReplicaUpdated), "no other event opens the stream"
        replica_id = replica_id_of(event.sandbox_id)
        replica = Replica(id=replica_id, tenant_id=event.tenant_id, stamp=event.stamp)
    replica = replace(replica, version=replica.version + 1)
    match event:
        case events.ReplicaUpdated():
            copy = replica.copy if event.original else None
            return replace(replica, stamp=event.stamp, original=event.original, copy=copy)
        case events.ReplicaCopying():
            return replace(replica, worker_id=event.worker_id)
        case events.VolumeCopied():
            return copies.with_volume(replica, event, at)
        case events.ReplicaStored():
            options = replica.operations[0].options
            assert isinstance(options, CopyOptions)
            copy = copies.Copy(options.foreign.layer, event.layer, options.size)
            return replace(replica, copy=copy)
        case events.OperationRequested():
            return replace(replica.with_requested(event, at), tried_for=replica.stamp, failure=None)
        case events.OperationStarted():
            return replica.with_first(started_at=at, stage="store")
        case events.OperationSucceeded():
            return replica.without(event.operation_id)
        case events.OperationFailed() | events.OperationCanceled():
            return replace(replica.without(event.operation_id), failure=event.failure)
    raise ValueError(f"{event.type} does not belong in a replica's stream")
