"""The events of an operation, which are the same in every stream, and each kind's options."""

from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct

from sandlot_shared.domain.events.base import BaseEvent
from sandlot_shared.domain.events.values import Failure, ForeignLayer, Layer, Snapshot, Spec
from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.wire import NO_NETWORK, NetworkPolicy, OperationKind

Reason = Literal[
    "caller",
    "call_inside",
    "idle",
    "timeout",
    "checkpoint",
    "build",
    "batch",
    "drain",
    "worker_lost",
    "pressure",
    "ceiling",
    "duplicate",
    "move",
    "resize",
    "resize_failed",
    "rollback",
]


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What every kind of operation has."""

    reason: Reason = "caller"


class SuspendOptions(Options, frozen=True, kw_only=True):
    memory: bool = True


class Precopy(Struct, frozen=True):
    """A layer that a worker has fetched ahead of a sandbox's move to it."""

    worker_id: str
    layer: Layer


class WakeOptions(Options, frozen=True, kw_only=True):
    memory: bool = True
    precopy: Precopy | None = None


class CreateOptions(Options, frozen=True, kw_only=True):
    origin: Layer | None = None
    memory: bool = True
    awaits_entrypoint: bool = False
    """The origin is a template's memory, in which any entrypoint has yet to start."""


class RollbackOptions(Options, frozen=True, kw_only=True):
    origin: Layer
    snapshot_id: str
    memory: bool = True
    size: Size | None = None
    """The snapshot's. Without it, that is the sandbox's own."""
    is_own: bool = False
    """The snapshot was taken of this sandbox, so the guest keeps its hostname and machine id."""
    awaits_entrypoint: bool = False
    keep_volumes: bool = False


class ResizeOptions(Options, frozen=True, kw_only=True):
    cpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    restart: bool = False

    def applied_to(self, size: Size) -> Size:
        return Size(
            self.cpus or size.cpus,
            self.memory_mib or size.memory_mib,
            self.disk_mib or size.disk_mib,
        )

    def needs_boot(self, size: Size) -> bool:
        wanted = self.applied_to(size)
        return (wanted.cpus, wanted.memory_mib) != (size.cpus, size.memory_mib)


class SnapshotOptions(Options, frozen=True, kw_only=True):
    name: str | None = None
    ttl_s: float | None = None
    memory: bool = True
    template_id: str | None = None
    """If the capture is for a build, the template that gets the layer."""
    destination: str | None = None
    """If the capture is a drain's pre-copy, the worker that fetches the layer."""


class CommitOptions(Options, frozen=True, kw_only=True):
    volume_id: str | None = None
    """In a sandbox's stream, the volume that asked."""


class DeleteOptions(Options, frozen=True, kw_only=True):
    commit: bool = True
    """False drops what the sandbox has written to its volumes since their last commit."""


class ForkOptions(Options, frozen=True, kw_only=True):
    children: tuple[str, ...]
    child_spec: Spec


class BatchOptions(ForkOptions, frozen=True, kw_only=True):
    create: CreateOptions = CreateOptions()
    """The options of each child's create."""


class NetworkOptions(Options, frozen=True, kw_only=True):
    network: NetworkPolicy


class MoveOptions(Options, frozen=True, kw_only=True):
    region: str


class BuildOptions(Options, frozen=True, kw_only=True):
    """A build has a `recipe`, which runs in a VM of its own, or a `sandbox_id` to capture."""

    tags: tuple[str, ...] = ()
    pool_size: int | None = None
    sandbox_id: str | None = None
    memory: bool = True
    """Whether the capture of `sandbox_id` includes its memory."""
    recipe: Recipe | None = None
    origin: Layer | None = None
    """The steps begin on this layer's disk."""
    size: Size = Size()
    env_names: tuple[str, ...] = ()
    network: NetworkPolicy = NO_NETWORK


class CopyOptions(Options, frozen=True, kw_only=True):
    foreign: ForeignLayer
    size: Size
    made_from: str
    name: str | None = None
    version: Snapshot | None = None
    """The original, if this is the first use of a template's version in the region."""


OPTIONS_OF_KIND: dict[OperationKind, type[Options]] = {
    "create": CreateOptions,
    "batch": BatchOptions,
    "pause": Options,
    "suspend": SuspendOptions,
    "wake": WakeOptions,
    "snapshot": SnapshotOptions,
    "fork": ForkOptions,
    "rollback": RollbackOptions,
    "resize": ResizeOptions,
    "network": NetworkOptions,
    "move": MoveOptions,
    "delete": DeleteOptions,
    "delete_snapshot": Options,
    "copy": CopyOptions,
    "build": BuildOptions,
    "create_volume": Options,
    "commit": CommitOptions,
    "delete_volume": Options,
}

# The tag of the options is the `kind` beside them, which msgspec cannot use. So they are decoded
# as plain JSON, and the struct that holds them calls `convert_options`.
if TYPE_CHECKING:
    OptionsOfKind = Options
else:
    OptionsOfKind = Any


def convert_options(holder: Struct, kind: OperationKind, options: object) -> None:
    """Gives `holder.options` the type that belongs to `kind`."""
    if type(options) is not (wanted := OPTIONS_OF_KIND[kind]):
        converted = msgspec.convert(msgspec.to_builtins(options), wanted)
        msgspec.structs.force_setattr(holder, "options", converted)


class OperationEvent(BaseEvent, frozen=True, kw_only=True):
    operation_id: str


class OperationRequested(OperationEvent, frozen=True, tag="operation.requested"):
    """An operation is accepted, and queued."""

    kind: OperationKind
    traceparent: str | None = None
    options: OptionsOfKind = Options()
    actor: str | None = None
    """The key that asked. It is here so that the state has it for the later events."""

    def __post_init__(self) -> None:
        convert_options(self, self.kind, self.options)


class OperationStarted(OperationEvent, frozen=True, tag="operation.started"):
    """Its turn has come."""


class OperationSucceeded(OperationEvent, frozen=True, tag="operation.succeeded"):
    """It has ended, with its result."""

    result: dict[str, Any] = {}


class OperationFailed(OperationEvent, frozen=True, tag="operation.failed"):
    """It has ended without its effect."""

    failure: Failure


class OperationCanceled(OperationEvent, frozen=True, tag="operation.canceled"):
    """A caller or a delete has canceled it, or it is no longer needed."""

    failure: Failure


OperationEnded = OperationSucceeded | OperationFailed | OperationCanceled
OperationChanged = OperationRequested | OperationStarted | OperationEnded
