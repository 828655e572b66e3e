"""The events of a sandbox's stream."""

from sandlot_shared.domain.events.base import BaseEvent
from sandlot_shared.domain.events.values import (
    Capture,
    Failure,
    Layer,
    Mount,
    Spec,
    Timers,
    VolumeLayer,
)
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.wire import NetworkPolicy, Source


class SandboxRequested(BaseEvent, frozen=True, tag="sandbox.requested"):
    """A create is accepted. It opens the sandbox's history."""

    schema_version = 2

    sandbox_id: str
    tenant_id: str
    spec: Spec


class SandboxPlaced(BaseEvent, frozen=True, tag="sandbox.placed"):
    """It has a worker, and capacity there."""

    worker_id: str
    epoch: int


class SandboxUnplaced(BaseEvent, frozen=True, tag="sandbox.unplaced"):
    """It waits for a worker again: its own was lost before it had a VM, or could not restore it."""

    epoch: int


class SandboxCreated(BaseEvent, frozen=True, tag="sandbox.created"):
    """It runs, and takes commands."""

    source: Source


class SandboxUpdated(BaseEvent, frozen=True, tag="sandbox.updated"):
    """Its metadata, timers, public ports or replica's region have changed."""

    metadata: dict[str, str]
    timers: Timers = Timers()
    restarts_timeout: bool = False
    public_ports: tuple[int, ...] = ()
    replica_region: str | None = None


class SandboxNetworkChanged(BaseEvent, frozen=True, tag="sandbox.network_changed"):
    """A new network policy holds."""

    network: NetworkPolicy


class SandboxCaptured(BaseEvent, frozen=True, tag="sandbox.captured"):
    """Its memory and disk are saved on its worker."""

    capture: Capture


class SandboxStored(BaseEvent, frozen=True, tag="sandbox.stored"):
    """The capture is in the object store."""

    layer: Layer
    newest_snapshot_id: str | None = None
    """Set if the sandbox has failed meanwhile: a restore then goes to this snapshot."""


class SandboxFetching(BaseEvent, frozen=True, tag="sandbox.fetching"):
    """Its worker, or the one that a drain will move it to, fetches the snapshot."""

    volume_layer_id: str | None = None
    """Set if it fetches a version of one of its volumes instead."""


class SandboxFetched(BaseEvent, frozen=True, tag="sandbox.fetched"):
    """Its worker has what it was fetching."""


class SandboxVolumesCaptured(BaseEvent, frozen=True, tag="sandbox.volumes_captured"):
    """Those of its volumes that have changed are saved on its worker.

    Unless `is_synced`, the guest could not write out its files, so they are as after a power cut.
    """

    layer_ids: tuple[str, ...]
    is_synced: bool = True


class SandboxVolumeStored(BaseEvent, frozen=True, tag="sandbox.volume_stored"):
    """One of those is in the object store. They are committed together, after the last."""

    layer: VolumeLayer


class SandboxVolumesChanged(BaseEvent, frozen=True, tag="sandbox.volumes_changed"):
    """A commit, a delete or a rollback has left its volumes at these versions."""

    volumes: tuple[Mount, ...]


class SandboxSuspended(BaseEvent, frozen=True, tag="sandbox.suspended"):
    """It is stored, and has no VM."""


class SandboxRolledBack(BaseEvent, frozen=True, tag="sandbox.rolled_back"):
    """It runs as it was in a snapshot."""

    source: Source


class SandboxResized(BaseEvent, frozen=True, tag="sandbox.resized"):
    """It has another size: by a resize, or by going back to a snapshot of that size."""

    size: Size
    previous: Size


class SandboxPaused(BaseEvent, frozen=True, tag="sandbox.paused"):
    """It is frozen in its worker's memory."""


class SandboxHeld(BaseEvent, frozen=True, tag="sandbox.held"):
    """Its worker has paused it, since the host is short of disk or memory. Nothing is lost."""

    failure: Failure


class SandboxWoken(BaseEvent, frozen=True, tag="sandbox.woken"):
    """It runs again. After a pause `source` is null, since the same VM goes on."""

    source: Source | None = None


class SandboxFailed(BaseEvent, frozen=True, tag="sandbox.failed"):
    """Its VM is gone, or never started."""

    failure: Failure
    newest_snapshot_id: str | None = None


class SandboxRestored(BaseEvent, frozen=True, tag="sandbox.restored"):
    """It runs again after its host lost its VM. All that it did since the snapshot is gone."""

    snapshot_id: str | None
    age_s: float | None


class SandboxRecovered(BaseEvent, frozen=True, tag="sandbox.recovered"):
    """Its worker is back with the VM, so nothing is gone."""


class SandboxDeleted(BaseEvent, frozen=True, tag="sandbox.deleted"):
    """Only its history and the snapshots that callers took are left."""


SandboxEvent = (
    SandboxRequested
    | SandboxPlaced
    | SandboxUnplaced
    | SandboxCreated
    | SandboxUpdated
    | SandboxNetworkChanged
    | SandboxCaptured
    | SandboxStored
    | SandboxFetching
    | SandboxFetched
    | SandboxVolumesCaptured
    | SandboxVolumeStored
    | SandboxVolumesChanged
    | SandboxSuspended
    | SandboxRolledBack
    | SandboxResized
    | SandboxPaused
    | SandboxHeld
    | SandboxWoken
    | SandboxFailed
    | SandboxRestored
    | SandboxRecovered
    | SandboxDeleted
)
