"""The state of a volume's stream, and how each event changes it."""

from datetime import datetime

from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.decider import LayerUse, Resource
from sandlot_shared.domain.events import Mount, Volume
from sandlot_shared.domain.id_kinds import is_file_server
from sandlot_shared.domain.volume.commands import Writer
from sandlot_shared.protocol import wire


class VolumeState(Resource, frozen=True, kw_only=True):
    volume: Volume
    created_at: datetime
    committed_at: datetime | None = None
    writer: Writer | None = None
    is_deleted: bool = False

    @property
    def layer_uses(self) -> dict[str, LayerUse]:
        """Only the newest version. An older one stays while a reader or a snapshot uses it."""
        layer = None if self.is_deleted else self.volume.layer
        return {layer.id: LayerUse(layer.id, layer.family)} if layer else {}


def evolve(state: VolumeState | None, event: events.Event, at: datetime) -> VolumeState:
    if isinstance(event, events.VolumeCreated):
        volume = event.volume
        return VolumeState(
            id=volume.id, tenant_id=volume.tenant_id, version=1, volume=volume, created_at=at
        )
    assert state is not None, "a stream opens with volume.created"
    state = replace(state, version=state.version + 1)
    match event:
        case events.VolumeLeased():
            return replace(state, writer=Writer(event.writer_id, event.writer_name))
        case events.VolumeCommitted():
            volume = replace(state.volume, version=event.number, layer=event.layer)
            return replace(state, volume=volume, committed_at=at)
        case events.VolumeReleased():
            return replace(state, writer=None)
        case events.VolumeDeleted():
            return replace(state, is_deleted=True)
        case events.OperationRequested():
            return state.with_requested(event, at)
        case events.OperationStarted():
            return state.with_first(started_at=at, stage="sandbox")
        case events.OperationSucceeded() | events.OperationFailed() | events.OperationCanceled():
            return state.without(event.operation_id)
    raise ValueError(f"{event.type} does not belong in a volume's stream")


def mount_of(volume: Volume, path: str, read_only: bool = False) -> Mount:
    return Mount(
        volume_id=volume.id,
        name=volume.name,
        path=path,
        size_mib=volume.size_mib,
        read_only=read_only,
        version=volume.version,
        layer=volume.layer,
    )


def describe_mounts(mounts: tuple[Mount, ...]) -> list[wire.MountInfo]:
    return [
        wire.MountInfo(
            volume_id=each.volume_id,
            name=each.name,
            path=each.path,
            read_only=each.read_only,
            version=each.version,
        )
        for each in mounts
    ]


def describe_volume(state: VolumeState, region: str) -> wire.VolumeInfo:
    volume = state.volume
    writer = None if state.writer and is_file_server(state.writer.id) else state.writer
    return wire.VolumeInfo(
        id=volume.id,
        name=volume.name,
        size_mib=volume.size_mib,
        version=volume.version,
        stored_bytes=volume.layer.whole_bytes if volume.layer else 0,
        writer_id=writer.id if writer else None,
        writer_name=writer.name if writer else None,
        source_id=volume.source_id,
        deleted_with=volume.deleted_with,
        region=region,
        created_at=state.created_at,
        committed_at=state.committed_at,
    )
