"""The events of a sandbox's stream. They are stored for good: add fields only with defaults."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from sandlot_shared import wire
from sandlot_shared.errors import Cause
from sandlot_shared.recipes import Recipe
from sandlot_shared.sizes import Size
from sandlot_shared.wire import NetworkPolicy, OperationKind, Source

SCHEMA_VERSION = 1


class Failure(Struct, frozen=True):
    cause: Cause
    message: str


class Timers(Struct, frozen=True, kw_only=True):
    idle_timeout_s: float | None = wire.DEFAULT_IDLE_TIMEOUT_S
    on_idle: wire.TimerAction = "suspend"
    timeout_s: float | None = None
    on_timeout: wire.TimerAction = "delete"
    auto_wake: bool = True
    checkpoint_every_s: float | None = None
    checkpoints_kept: int = wire.DEFAULT_CHECKPOINTS_KEPT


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
    is_builder: bool = False
    """It is there to make a template or copy a snapshot, and goes after its last operation."""


class Capture(Struct, frozen=True, kw_only=True):
    """A sandbox's memory, devices and disk, saved on its worker."""

    frozen_ms: float
    architecture: str
    compatibility: str
    """The memory loads only on a worker whose own is equal."""
    platform: str
    """The same, for people."""


class Layer(Struct, frozen=True, kw_only=True):
    """A capture that is in the object store. It stays for as long as any sandbox refers to it."""

    id: str
    family: str
    instance: str
    worker_id: str
    capture: Capture
    stored_bytes: int
    public_layers: tuple[str, ...]
    stored_at: datetime | None = None
    whole_bytes: int = 0
    """With all that it has inherited, public layers aside."""


class ForeignLayer(Struct, frozen=True):
    region: str
    layer: Layer


class Snapshot(Struct, frozen=True, kw_only=True):
    """A layer that a tenant can name."""

    id: str
    name: str | None
    kind: Literal["manual", "checkpoint", "template"]
    layer: Layer
    created_at: datetime
    expires_at: datetime | None
    template: str | None = None
    tagged_at: dict[str, datetime] = {}
    pool_size: int = 0


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Of an operation. Each kind reads those that it has."""

    reason: Literal[
        "caller", "call_inside", "idle", "timeout", "checkpoint", "build", "drain", "worker_lost"
    ] = "caller"
    origin: Layer | None = None
    foreign: ForeignLayer | None = None
    """A create with it starts no VM: it copies this layer here, and ends suspended in the copy."""
    memory: bool = True
    snapshot_id: str | None = None
    name: str | None = None
    ttl_s: float | None = None
    children: tuple[str, ...] = ()
    child_spec: Spec | None = None
    network: NetworkPolicy | None = None
    template: str | None = None
    tags: tuple[str, ...] = ()
    pool_size: int = 0


class BaseEvent(Struct, frozen=True, kw_only=True, tag_field="type"):
    operation_id: str | None = None

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class SandboxRequested(BaseEvent, frozen=True, tag="sandbox.requested"):
    """A create is accepted. It opens the sandbox's history."""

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
    """Its metadata, timers or public ports have changed."""

    metadata: dict[str, str]
    timers: Timers = Timers()
    restarts_timeout: bool = False
    public_ports: tuple[int, ...] = ()


class SandboxNetworkChanged(BaseEvent, frozen=True, tag="sandbox.network_changed"):
    """A new network policy holds."""

    network: NetworkPolicy


class SandboxCaptured(BaseEvent, frozen=True, tag="sandbox.captured"):
    """Its memory and disk are saved on its worker."""

    capture: Capture


class SandboxStored(BaseEvent, frozen=True, tag="sandbox.stored"):
    """The capture is in the object store."""

    layer: Layer


class SandboxFetching(BaseEvent, frozen=True, tag="sandbox.fetching"):
    """Its worker lacks the snapshot, and fetches it."""


class SandboxFetched(BaseEvent, frozen=True, tag="sandbox.fetched"):
    """Its worker has the snapshot."""


class SandboxSuspended(BaseEvent, frozen=True, tag="sandbox.suspended"):
    """It is stored, and has no VM."""


class SandboxRolledBack(BaseEvent, frozen=True, tag="sandbox.rolled_back"):
    """It runs as it was in a snapshot."""

    source: Source


class SandboxPaused(BaseEvent, frozen=True, tag="sandbox.paused"):
    """It is frozen in its worker's memory."""


class SandboxWoken(BaseEvent, frozen=True, tag="sandbox.woken"):
    """It runs again. After a pause `source` is null, since the same VM goes on."""

    source: Source | None = None


class SandboxFailed(BaseEvent, frozen=True, tag="sandbox.failed"):
    """Its VM is gone, or never started."""

    failure: Failure
    newest_snapshot_id: str | None = None


class SandboxRestored(BaseEvent, frozen=True, tag="sandbox.restored"):
    """It runs again after the loss of its worker. All that it did since the snapshot is gone."""

    snapshot_id: str | None
    age_s: float | None


class SandboxRecovered(BaseEvent, frozen=True, tag="sandbox.recovered"):
    """Its worker is back with the VM, so nothing is gone."""


class SandboxDeleted(BaseEvent, frozen=True, tag="sandbox.deleted"):
    """Only its history and its named snapshots are left."""


class SnapshotCreated(BaseEvent, frozen=True, tag="snapshot.created"):
    """A snapshot was taken of the subject."""

    snapshot: Snapshot


class SnapshotDeleted(BaseEvent, frozen=True, tag="snapshot.deleted"):
    """It was deleted, has expired, or was a checkpoint too many."""

    snapshot_id: str


class TemplateChanged(BaseEvent, frozen=True, tag="template.changed"):
    """A version gained or lost a tag, or got a new pool size."""

    snapshot_id: str
    tag: str | None
    pool_size: int
    untags: bool = False


class OperationEvent(BaseEvent, frozen=True, kw_only=True):
    operation_id: str


class OperationRequested(OperationEvent, frozen=True, tag="operation.requested"):
    """An operation is accepted, and queued."""

    kind: OperationKind
    traceparent: str | None = None
    options: Options = Options()


class OperationStarted(OperationEvent, frozen=True, tag="operation.started"):
    """Its turn has come."""


class OperationSucceeded(OperationEvent, frozen=True, tag="operation.succeeded"):
    """It has ended, with its result."""

    result: dict[str, Any] = {}


class OperationFailed(OperationEvent, frozen=True, tag="operation.failed"):
    """It has ended without its effect."""

    failure: Failure


class OperationCanceled(OperationEvent, frozen=True, tag="operation.canceled"):
    """A delete, or the sandbox's return, has made it pointless."""

    failure: Failure


OperationEnded = OperationSucceeded | OperationFailed | OperationCanceled

Event = (
    SandboxRequested
    | SandboxPlaced
    | SandboxUnplaced
    | SandboxCreated
    | SandboxUpdated
    | SandboxNetworkChanged
    | SandboxPaused
    | SandboxCaptured
    | SandboxStored
    | SandboxSuspended
    | SandboxFetching
    | SandboxFetched
    | SandboxWoken
    | SandboxRolledBack
    | SandboxFailed
    | SandboxRestored
    | SandboxRecovered
    | SandboxDeleted
    | SnapshotCreated
    | SnapshotDeleted
    | TemplateChanged
    | OperationRequested
    | OperationStarted
    | OperationEnded
)


class CommandStarted(BaseEvent, frozen=True, tag="command.started"):
    """With the program's name, but no argument."""

    command_id: str
    program: str


class CommandExited(BaseEvent, frozen=True, tag="command.exited"):
    """A command has ended, whether or not anyone waited for it."""

    command_id: str
    outcome: wire.Outcome
    exit_code: int | None


class BuildOutput(BaseEvent, frozen=True, tag="build.output"):
    """A piece of a template build's log."""

    text: str


class EgressAllowed(BaseEvent, frozen=True, tag="egress.allowed"):
    """At most once a minute for each host and port."""

    host: str
    port: int


class EgressDenied(BaseEvent, frozen=True, tag="egress.denied"):
    """At most once a second for each. `allow` is the entry that would let it through."""

    host: str
    port: int | None
    rule: str
    allow: str | None


class UsageSampled(BaseEvent, frozen=True, tag="usage.sampled"):
    """The host's CPU time that its VM has used since the last sample."""

    cpu_seconds: float


class ActivityDropped(BaseEvent, frozen=True, tag="activity.dropped"):
    """So many events were over the sandbox's limit."""

    count: int


# What happens inside a sandbox. It is history, but changes no state, and it expires.
Activity = (
    CommandStarted
    | CommandExited
    | BuildOutput
    | EgressAllowed
    | EgressDenied
    | UsageSampled
    | ActivityDropped
)


class Recorded(Struct, frozen=True):
    """An event as the relay publishes it. Activity has the version 0.

    The position is 0 in a request's early copy, which only the services see.
    """

    position: int
    stream_id: str
    version: int
    tenant_id: str
    at: datetime
    traceparent: str | None
    event: Event | Activity

    @property
    def id(self) -> str:
        return f"{self.stream_id}-{self.version or f'a{self.position}'}"
