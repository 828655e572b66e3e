"""What can be asked of a sandbox, besides the commands in `domain.commands`."""

from collections.abc import Callable

from msgspec import UNSET, Struct, UnsetType

from sandlot_shared.domain.events import (
    CreateOptions,
    Failure,
    Options,
    SandboxArrived,
    SnapshotOptions,
    Spec,
    Timers,
)
from sandlot_shared.domain.ownership import Holding
from sandlot_shared.protocol.messages import Report
from sandlot_shared.protocol.wire import ForkResult, NetworkPolicy, OperationKind


class Create(Struct, frozen=True):
    sandbox_id: str
    tenant_id: str
    spec: Spec
    operation_id: str
    traceparent: str | None = None
    options: CreateOptions = CreateOptions()


class Request(Struct, frozen=True):
    """Queue an operation other than a create."""

    kind: OperationKind
    operation_id: str
    traceparent: str | None = None
    options: Options = Options()


class Update(Struct, frozen=True):
    """Only the timers that `changed` names are taken from `timers`."""

    metadata: dict[str, str] | None
    timers: Timers = Timers()
    changed: tuple[str, ...] = ()
    public_ports: tuple[int, ...] | None = None
    replica_region: str | UnsetType | None = UNSET


class Confine(Struct, frozen=True):
    """Take away what the tenant's ceiling forbids. A change of network gets `operation_id`."""

    operation_id: str
    narrow_network: Callable[[NetworkPolicy], NetworkPolicy]
    narrow_ports: Callable[[tuple[int, ...]], tuple[int, ...]]


class CaptureForBuild(Struct, frozen=True):
    """From a template, which gets a `FinishCapture` back whatever comes of it."""

    operation_id: str
    traceparent: str | None
    options: SnapshotOptions


class WithdrawCapture(Struct, frozen=True):
    """From a template whose build was canceled. A capture that has started runs to its end."""

    operation_id: str


class FinishFork(Struct, frozen=True):
    """Every child runs or has failed."""

    operation_id: str
    result: ForkResult


class Checkpoint(Struct, frozen=True):
    """A default checkpoint is due, since the sandbox has changes that are not stored."""

    operation_id: str


class Recover(Struct, frozen=True):
    """A lost worker is back. Only a heartbeat proves that: other reports may be older."""

    worker_id: str
    report: Report


class Move(Struct, frozen=True):
    """Leave a worker that is being drained."""

    worker_id: str
    destination: str | None = None
    """The worker to copy it to while it still runs. Without one, it is suspended at once."""


class ObserveReplica(Struct, frozen=True):
    """The region that is to keep its replica has answered."""

    region: str
    holding: Holding


class MissReplica(Struct, frozen=True):
    """That region has refused, or cannot be asked."""

    region: str
    failure: Failure


class TakenNames(Struct, frozen=True):
    """Which of an arriving sandbox's names are in use in this region."""

    sandbox: bool = False
    volumes: tuple[str, ...] = ()


class Arrive(Struct, frozen=True):
    """From its replica, which becomes the sandbox."""

    event: SandboxArrived
    taken: TakenNames
    wake_id: str | None = None
    is_rescue: bool = False
