"""Sandboxes and snapshots."""

from datetime import datetime
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from sandlot_shared.protocol.wire.base import (
    DEFAULT_CHECKPOINTS_KEPT,
    DEFAULT_TEMPLATE,
    MAX_BATCH,
    MAX_FORKS,
    MAX_SECONDS,
    MIN_DISK_MIB,
    MIN_MEMORY_MIB,
    Env,
    HostHeader,
    LossAction,
    Metadata,
    Name,
    Ports,
    QueueTimeout,
    Request,
    Seconds,
    TemplateReference,
    TimerAction,
)
from sandlot_shared.protocol.wire.network import NO_NETWORK, NetworkPolicy
from sandlot_shared.protocol.wire.volumes import MAX_MOUNTS, MountInfo, MountVolume

_Cpus = Annotated[int, Meta(ge=1, le=32)]
_MemoryMib = Annotated[int, Meta(ge=MIN_MEMORY_MIB, le=1024**2)]
_DiskMib = Annotated[int, Meta(ge=MIN_DISK_MIB, le=1024**2)]


class UpdateSandbox(Request, kw_only=True):
    """A field that is left out stays as it is. Null turns a timer or the replica off."""

    metadata: Annotated[Metadata | None, Meta(description="Replaces all metadata.")] = None
    public_ports: Annotated[Ports | None, Meta(description="Open to anyone; 0 means all.")] = None
    idle_timeout_s: Seconds | UnsetType | None = UNSET
    on_idle: TimerAction | UnsetType = UNSET
    timeout_s: Seconds | UnsetType | None = UNSET
    on_timeout: TimerAction | UnsetType = UNSET
    timeout_keeps_memory: bool | UnsetType = UNSET
    auto_wake: bool | UnsetType = UNSET
    checkpoint_every_s: Annotated[float, Meta(ge=1, le=MAX_SECONDS)] | UnsetType | None = UNSET
    checkpoints_kept: Annotated[int, Meta(ge=1, le=20)] | UnsetType = UNSET
    replica_region: Annotated[
        Name | UnsetType | None, Meta(description="Keep a copy of its stored state in this region.")
    ] = UNSET


class CreateSandbox(UpdateSandbox, kw_only=True):
    """With `snapshot_id`, the template and the size are the snapshot's."""

    template: TemplateReference = DEFAULT_TEMPLATE
    image: Annotated[str | None, Meta(description="An OCI image, in place of a template.")] = None
    registry_user: Annotated[str, Meta(max_length=256)] | None = None
    registry_secret: Annotated[
        Name | None, Meta(description="The name of the secret with the registry's password.")
    ] = None
    entrypoint: Annotated[
        bool, Meta(description="False keeps the image's ENTRYPOINT and CMD from running.")
    ] = True
    snapshot_id: Name | None = None
    memory: Annotated[bool, Meta(description="False boots from the snapshot's disk alone.")] = True
    name: Name | None = None
    cpus: _Cpus | None = None
    memory_mib: _MemoryMib | None = None
    disk_mib: _DiskMib | None = None
    volumes: Annotated[list[MountVolume], Meta(max_length=MAX_MOUNTS)] = []
    env: Env = {}
    queue_timeout_s: QueueTimeout = 60
    network: NetworkPolicy = NO_NETWORK
    port_host: HostHeader | None = None
    on_worker_lost: LossAction = "fail"
    record: Annotated[
        bool | None, Meta(description="Keep its commands and their output. Null is the tenant's.")
    ] = None
    region: Name | None = None
    regions: (
        Annotated[
            list[Name],
            Meta(min_length=1, max_length=16, description="The first that is up and has room."),
        ]
        | None
    ) = None


class CreateBatch(CreateSandbox, kw_only=True):
    """So many sandboxes, all alike. They can have no `name`."""

    count: Annotated[int, Meta(ge=1, le=MAX_BATCH)]


class ForkSandbox(UpdateSandbox, kw_only=True):
    """Children inherit all but the name. `env` adds to the parent's."""

    count: Annotated[int, Meta(ge=1, le=MAX_FORKS)] = 1
    env: Env = {}
    queue_timeout_s: QueueTimeout | None = None
    network: NetworkPolicy | None = None


class SuspendSandbox(Request):
    memory: Annotated[bool, Meta(description="False stores the disk alone.")] = True


class WakeSandbox(Request):
    memory: Annotated[bool, Meta(description="False boots from the disk alone.")] = True


class MoveSandbox(Request):
    region: Name


class RollBack(Request):
    snapshot_id: Name
    memory: Annotated[bool, Meta(description="False boots from the snapshot's disk alone.")] = True
    keep_volumes: Annotated[
        bool, Meta(description="Commits and keeps its volumes, and boots if they have changed.")
    ] = False


class ResizeSandbox(Request, kw_only=True):
    """A field that is left out stays as it is. A disk can only grow."""

    cpus: _Cpus | None = None
    memory_mib: _MemoryMib | None = None
    disk_mib: _DiskMib | None = None
    restart: Annotated[
        bool, Meta(description="Allows the boot that `cpus` and `memory_mib` need.")
    ] = False


class TakeSnapshot(Request, kw_only=True):
    name: Name | None = None
    ttl_s: Seconds | None = None
    memory: Annotated[bool, Meta(description="False stores the disk alone.")] = True


class CopySnapshot(Request):
    region: Name
    name: Name | None = None


class SandboxInfo(Struct, kw_only=True):
    id: str
    name: str | None
    state: str
    cause: Annotated[str | None, Meta(description="Why it has failed, or its host has paused it.")]
    fault: str | None
    message: str | None
    template: str
    cpus: int
    memory_mib: int
    disk_mib: int
    env_names: list[str]
    metadata: dict[str, str]
    network: dict[str, Any]
    region: str
    created_at: datetime
    volumes: list[MountInfo] = []
    public_ports: list[int] = []
    port_host: str | None = None
    on_worker_lost: str = "fail"
    record: bool = False
    newest_snapshot_id: Annotated[str | None, Meta(description="Once it has failed.")] = None
    snapshot_id: str | None = None
    parent_id: str | None = None
    idle_timeout_s: float | None = None
    on_idle: str = "suspend"
    timeout_s: float | None = None
    on_timeout: str = "delete"
    timeout_keeps_memory: bool = True
    timeout_at: datetime | None = None
    auto_wake: bool = True
    checkpoint_every_s: float | None = None
    checkpoints_kept: int = DEFAULT_CHECKPOINTS_KEPT
    replica_region: str | None = None
    replica_saved_at: Annotated[
        datetime | None, Meta(description="When the state was stored that its replica has.")
    ] = None
    replica_age_s: float | None = None
    replica_error: Annotated[str | None, Meta(description="Why the last copy has failed.")] = None


class SnapshotInfo(Struct, kw_only=True):
    id: str
    name: str | None
    kind: Annotated[str, Meta(description="`manual`, `checkpoint` or `template`.")]
    sandbox_id: Annotated[str | None, Meta(description="Of which it was taken, if of any.")]
    template: str
    cpus: int
    memory_mib: int
    disk_mib: int
    stored_bytes: int
    created_at: datetime
    expires_at: datetime | None
    memory: Annotated[bool, Meta(description="If false, what starts from it boots.")] = True
    volumes: list[MountInfo] = []
