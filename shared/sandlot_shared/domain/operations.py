"""What is the same for the operations of every resource: their queue, and how callers see them."""

from datetime import datetime
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import FAULT
from sandlot_shared.domain.events import Capture, Layer, Options, OptionsOfKind
from sandlot_shared.domain.id_kinds import Kind, kind_of, sibling_id
from sandlot_shared.protocol import wire

# Unfinished operations are part of the state that every append rewrites, so they are limited.
MAX_PENDING_OPERATIONS = 64
MAX_PENDING_BYTES = 2 * 1024 * 1024
# The worker can evict a layer between its fetch and its use, so a fetch may need repeating.
MAX_FETCHES = 3

Stage = Literal["worker", "capture", "store", "fetch", "children", "sandbox", "region"]
"""What a started operation waits for: the worker, the capture of a build's VM or of volumes alone,
the snapshotter's store or fetch, its children, the sandbox that a build or a commit needs, or the
region that a sandbox moves to.
"""


class Pending(Struct, frozen=True):
    """An operation that has not ended."""

    id: str
    kind: wire.OperationKind
    requested_at: datetime
    traceparent: str | None = None
    options: OptionsOfKind = Options()
    started_at: datetime | None = None
    """When its present stage began."""
    stage: Stage = "worker"
    capture: Capture | None = None
    fetches: int = 0
    requeued_at: datetime | None = None
    requeues: int = 0
    actor: str | None = None
    """The id of the key that requested it."""
    unstored_volumes: tuple[str, ...] = ()
    """The ids of the volumes' layers that it has captured, and has yet to store."""
    stored_volumes: tuple[events.VolumeLayer, ...] = ()
    is_synced: bool = True
    """False if it has captured volumes whose files the guest could not write out."""
    fetching_volume: str | None = None
    """The id of the layer that its latest fetch is for, if that is a volume's."""

    def __post_init__(self) -> None:
        events.convert_options(self, self.kind, self.options)

    @property
    def origin(self) -> Layer | None:
        """The layer that the request names to start from."""
        options = self.options
        if isinstance(options, events.CreateOptions | events.RollbackOptions | events.BuildOptions):
            return options.origin
        return None

    @property
    def wants_memory(self) -> bool:
        """False if its caller asked to save, or to start from, the disk alone."""
        return getattr(self.options, "memory", True)

    @property
    def wants_commit(self) -> bool:
        """It is a delete that must first store the sandbox's volumes."""
        return isinstance(self.options, events.DeleteOptions) and self.options.commit

    @property
    def is_rescue(self) -> bool:
        """It restarts a sandbox that we had stopped or lost: first, and despite any quota."""
        return self.options.reason in ("drain", "worker_lost", "move", "resize_failed")

    @property
    def is_restore(self) -> bool:
        """It is the automatic rollback of a sandbox whose host lost its VM."""
        return self.options.reason == "worker_lost"

    @property
    def destination(self) -> str | None:
        """The worker that is to fetch its layer, if it is a drain's pre-copy."""
        options = self.options
        return options.destination if isinstance(options, events.SnapshotOptions) else None

    @property
    def precopy(self) -> events.Precopy | None:
        """What was copied ahead for it, if it is a drain's wake."""
        return self.options.precopy if isinstance(self.options, events.WakeOptions) else None

    @property
    def layer_id(self) -> str:
        """The id of the layer that it makes, if it makes one."""
        return sibling_id(Kind.LAYER, self.id)


def describe_operation(
    target_id: str, pending: Pending, last: events.Event, at: datetime
) -> wire.Operation:
    operation = wire.Operation(
        id=pending.id,
        kind=pending.kind,
        state="running" if pending.started_at else "queued",
        target_id=target_id,
        sandbox_id=target_id if kind_of(target_id) == Kind.SANDBOX else None,
        created_at=pending.requested_at,
    )
    return with_outcome(operation, last, at)


def with_outcome(operation: wire.Operation, last: object, at: datetime) -> wire.Operation:
    """The operation after its latest event."""
    if isinstance(last, events.OperationSucceeded):
        return replace(operation, state="succeeded", result=last.result, finished_at=at)
    if isinstance(last, events.OperationFailed | events.OperationCanceled):
        cause, message = last.failure.cause, last.failure.message
        state = "failed" if isinstance(last, events.OperationFailed) else "canceled"
        error = wire.OperationError(cause, message, FAULT[cause])
        return replace(operation, state=state, error=error, finished_at=at)
    return operation
