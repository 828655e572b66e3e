"""The values that events carry."""

from datetime import datetime
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.wire import NetworkPolicy

SnapshotKind = Literal["manual", "checkpoint", "template"]


class Failure(Struct, frozen=True):
    cause: Cause
    message: str


class Timers(Struct, frozen=True, kw_only=True):
    idle_timeout_s: float | None = wire.DEFAULT_IDLE_TIMEOUT_S
    on_idle: wire.TimerAction = "suspend"
    timeout_s: float | None = None
    on_timeout: wire.TimerAction = "delete"
    timeout_keeps_memory: bool = True
    auto_wake: bool = True
    checkpoint_every_s: float | None = None
    checkpoints_kept: int = wire.DEFAULT_CHECKPOINTS_KEPT
    checkpoint_is_default: bool = False
    """The interval is the operator's and not the caller's, so an unchanged sandbox gets none."""


class VolumeLayer(Struct, frozen=True, kw_only=True):
    """One version of a volume in the object store: a layer that has only a disk."""

    id: str
    family: str
    stored_bytes: int
    whole_bytes: int


class Mount(Struct, frozen=True, kw_only=True):
    """A volume in a sandbox. Its place among the sandbox's mounts is its drive's number."""

    volume_id: str
    name: str
    path: str
    size_mib: int
    read_only: bool = False
    is_copy: bool = False
    """The volume was made for this sandbox, and is deleted with it."""
    version: int = 0
    layer: VolumeLayer | None = None
    """The version that the sandbox reads, or last committed. None is an empty volume."""
    is_synced: bool = True
    """False if the guest could not write out its files for its last commit."""

    @property
    def shape(self) -> tuple[str, int, bool]:
        """What a guest's memory knows of it, besides its content."""
        return self.path, self.size_mib, self.read_only

    @property
    def family(self) -> str:
        """That of its next layer."""
        return self.layer.family if self.layer else self.volume_id


class Spec(Struct, frozen=True, kw_only=True):
    """What the creator asked for. Environment variables appear by name alone."""

    template: str
    name: str | None = None
    size: Size = Size()
    env_names: tuple[str, ...] = ()
    metadata: dict[str, str] = {}
    network: NetworkPolicy = wire.NO_NETWORK
    public_ports: tuple[int, ...] = ()
    port_host: str | None = None
    on_worker_lost: wire.LossAction = "fail"
    queue_timeout_s: float
    timers: Timers = Timers()
    snapshot_id: str | None = None
    parent_id: str | None = None
    template_version: str | None = None
    recipe: Recipe | None = None
    """Only for a create from an image."""
    replica_region: str | None = None
    record: bool = False
    entrypoint: bool = True
    """Whether its image's ENTRYPOINT and CMD run."""
    volumes: tuple[Mount, ...] = ()


class Capture(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A sandbox's memory, devices and disk, saved on its worker."""

    frozen_ms: float
    architecture: str
    compatibility: str
    cpu_features: str = ""
    """These two decide where the memory loads: see `sandlot_shared.domain.compatibility`."""
    platform: str
    """The same in words, for error messages."""
    memory: bool = True
    """False if it has only the disk, so that whatever starts from it boots."""


class Layer(Struct, frozen=True, kw_only=True):
    """A capture that is in the object store. It stays for as long as anything uses it."""

    id: str
    family: str
    instance: str
    worker_id: str
    capture: Capture
    stored_bytes: int
    public_layers: tuple[str, ...]
    stored_at: datetime | None = None
    whole_bytes: int = 0
    """Its size with the chunks that it inherits, but without public layers."""
    volumes: tuple[Mount, ...] = ()
    """The VM's volumes at the moment of the capture. Its memory loads only with exactly these."""


class ForeignLayer(Struct, frozen=True):
    """A layer in another region's object store."""

    region: str
    layer: Layer


class Snapshot(Struct, frozen=True, kw_only=True):
    """A layer that a tenant can name, with what a sandbox needs to start from it."""

    id: str
    tenant_id: str
    name: str | None = None
    kind: SnapshotKind
    layer: Layer
    size: Size
    made_from: str
    """The template or image of the VM that was captured."""
    created_at: datetime
    expires_at: datetime | None = None
    sandbox_id: str | None = None
    """Null for a copy, and for a version that was built from a recipe."""
    template: str | None = None
    template_id: str | None = None
    """The name and the id of the template whose version it is."""
    start: str | None = None
    ready: str | None = None
    """The start and ready commands of the recipe that built it."""
    copy_of: str | None = None
    """For the copy of a version that another region has built, that version's id."""
    is_copy_of_sandbox: bool = False
    """That version was taken of a sandbox."""

    @property
    def awaits_entrypoint(self) -> bool:
        """Whether it is a template whose build has left any entrypoint to its sandboxes."""
        has_run = self.sandbox_id or self.is_copy_of_sandbox or self.start or self.ready
        return self.kind == "template" and not has_run

    def as_version(self, original: "Snapshot") -> "Snapshot":
        """This copy, standing in for a template's version. The original may be a copy too."""
        return replace(
            self,
            kind="template",
            template=original.template,
            start=original.start,
            ready=original.ready,
            copy_of=original.copy_of or original.id,
            is_copy_of_sandbox=original.is_copy_of_sandbox or original.sandbox_id is not None,
        )
