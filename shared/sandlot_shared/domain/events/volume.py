"""The events of a volume's stream."""

from msgspec import Struct

from sandlot_shared.domain.events.base import BaseEvent
from sandlot_shared.domain.events.values import VolumeLayer


class Volume(Struct, frozen=True, kw_only=True):
    """A disk that a tenant can name and mount, at its newest committed version."""

    id: str
    tenant_id: str
    name: str
    size_mib: int
    version: int = 0
    layer: VolumeLayer | None = None
    """None while it is empty."""
    source_id: str | None = None
    deleted_with: str | None = None
    """The sandbox whose own copy it is."""


class VolumeCreated(BaseEvent, frozen=True, tag="volume.created"):
    """Sandboxes can mount it. It opens the volume's history."""

    volume: Volume


class VolumeLeased(BaseEvent, frozen=True, tag="volume.leased"):
    """It has a writer, and takes no other until that one has released it."""

    writer_id: str
    writer_name: str | None = None


class VolumeCommitted(BaseEvent, frozen=True, tag="volume.committed"):
    """It has a new version. With `reverts`, a rollback has brought back earlier content."""

    number: int
    layer: VolumeLayer
    writer_id: str
    reverts: bool = False


class VolumeReleased(BaseEvent, frozen=True, tag="volume.released"):
    """It has no writer. With `is_lost`, it may lack that writer's last writes."""

    writer_id: str
    is_lost: bool = False


class VolumeDeleted(BaseEvent, frozen=True, tag="volume.deleted"):
    """It was deleted. Its readers and snapshots keep the versions that they have."""


VolumeEvent = VolumeCreated | VolumeLeased | VolumeCommitted | VolumeReleased | VolumeDeleted
