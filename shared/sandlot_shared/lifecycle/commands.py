"""What can be asked of a sandbox's lifecycle."""

from msgspec import Struct

from sandlot_shared.events import Failure, Options, Spec, Timers
from sandlot_shared.messages import Report
from sandlot_shared.transfers import Transferred
from sandlot_shared.wire import OperationKind


class Create(Struct, frozen=True):
    sandbox_id: str
    tenant_id: str
    spec: Spec
    operation_id: str
    traceparent: str | None = None
    options: Options = Options()
    then: "Request | None" = None
    """Queued behind the create, in the same append."""


class Request(Struct, frozen=True):
    """Queue an operation other than create."""

    kind: OperationKind
    operation_id: str
    traceparent: str | None = None
    options: Options = Options()


class Update(Struct, frozen=True):
    """Of the timers, only those named in `changed` are taken."""

    metadata: dict[str, str] | None
    timers: Timers = Timers()
    changed: tuple[str, ...] = ()
    public_ports: tuple[int, ...] | None = None


class ChangeTemplate(Struct, frozen=True):
    snapshot_id: str
    tag: str | None
    pool_size: int
    untags: bool = False


class Place(Struct, frozen=True):
    operation_id: str
    worker_id: str


class GiveUpWaiting(Struct, frozen=True):
    """Nothing fits. The waiting operation fails, if its deadline has passed."""

    failure: Failure
    at_once: bool = False


class Observe(Struct, frozen=True):
    worker_id: str
    report: Report


class Expire(Struct, frozen=True):
    """End the active operation, if it has taken too long."""

    timeout_s: float
    transfer_timeout_s: float


class ObserveTransfer(Struct, frozen=True):
    worker_id: str
    report: Transferred


class FinishFork(Struct, frozen=True):
    """Every child runs or has failed."""

    operation_id: str
    result: dict[str, object]


class Tick(Struct, frozen=True):
    """Act on a timer that is due. `idle_s` is known only from a heartbeat."""

    operation_id: str
    idle_s: float = 0


class Lose(Struct, frozen=True):
    """The worker has been silent for its whole grace period."""

    worker_id: str
    operation_id: str


class Recover(Struct, frozen=True):
    """From a heartbeat alone: any other report may be from before the loss."""

    worker_id: str
    report: Report


class Move(Struct, frozen=True):
    """Off a worker that is being drained."""

    worker_id: str
    suspend_id: str
    wake_id: str


Command = (
    Create
    | Request
    | Update
    | ChangeTemplate
    | Place
    | GiveUpWaiting
    | Observe
    | ObserveTransfer
    | FinishFork
    | Expire
    | Tick
    | Lose
    | Recover
    | Move
)
