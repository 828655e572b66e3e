"""What the scheduler and the workers tell each other, and what it hears of a commit."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from sandlot_shared.events import Activity, Capture, Failure, Recorded
from sandlot_shared.recipes import Recipe
from sandlot_shared.sizes import Size
from sandlot_shared.wire import NO_NETWORK, NetworkPolicy, Source


class Appended(Struct, frozen=True):
    """A hint about a commit. The scheduler acts only on what it reads from the record."""

    request: Recorded | None = None
    """Without its position."""
    is_awaited: bool = False
    has_placement: bool = False


class Expected(Struct, frozen=True):
    """A hint that a worker will soon be ordered to start this sandbox from its warm pool."""

    sandbox_id: str


class Phase(StrEnum):
    """What a worker holds of a sandbox."""

    RUNNING = "running"
    PAUSED = "paused"
    FROZEN = "frozen"
    """Paused for a suspend: calls wait to see how it ends."""
    STOPPED = "stopped"
    """No VM, but perhaps its disk."""
    GONE = "gone"


class Start(Struct, frozen=True, kw_only=True):
    """From the first that is given: a layer, an ended instance's disk, a recipe, or `base`."""

    layer_id: str | None = None
    disk_of: str | None = None
    memory: bool = True
    new_identity: bool = False
    recipe: Recipe | None = None

    @property
    def brings_state(self) -> bool:
        """Then no call may enter before a later order says that the start is recorded."""
        return bool(self.layer_id or self.disk_of)


class Order(Struct, frozen=True, kw_only=True):
    """Names a phase to reach, not a step to take, so that it can be repeated or skipped."""

    sandbox_id: str
    epoch: int
    version: int
    goal: Phase
    size: Size
    tenant_id: str = ""
    instance: str | None = None
    """Which VM is meant: the id of the operation that started it."""
    start: Start | None = None
    """Without it, a worker that lacks the instance reports the loss and never makes a blank one,
    and destroys every other instance. With it, the others are kept in case the start fails.
    """
    capture: str | None = None
    """The id of a layer to make of the instance."""
    min_idle_s: float | None = None
    """Refuse the capture, or the delete, if there has been activity in this time."""
    last_stored: tuple[str, str] | None = None
    """An instance and its newest stored layer, on which its next capture may rest."""
    network: NetworkPolicy = NO_NETWORK
    needs_lease: bool = False
    """It starts elsewhere if the worker is lost, so here it runs only under the lease."""
    sent_at: datetime | None = None
    sealed_env: bytes | None = None
    operation_id: str | None = None
    database_id: str = ""
    traceparent: str | None = None

    @property
    def rank(self) -> tuple[int, int]:
        return self.epoch, self.version


class Report(Struct, frozen=True, kw_only=True):
    """The phase that a sandbox is in after the order of this epoch and version."""

    sandbox_id: str
    epoch: int
    version: int
    phase: Phase
    instance: str | None = None
    failure: Failure | None = None
    source: Source | None = None
    capture: Capture | None = None
    lacks_layer: bool = False
    idle_s: float = 0
    """Only in a heartbeat."""
    traceparent: str | None = None

    @property
    def rank(self) -> tuple[int, int]:
        return self.epoch, self.version


class WorkerStatus(Struct, frozen=True, kw_only=True):
    address: str
    vmm: str
    vmm_version: str
    accelerator: str
    architecture: str
    cpu: str
    choice_reason: str = ""
    compatibility: str
    slots: int
    memory_mib: int
    """What it lends to sandboxes in all, overcommit included."""
    largest: Size
    templates: tuple[str, ...]
    pool_ready: int
    pool_target: int
    public_layers: tuple[str, ...] = ()
    draining: bool = False
    """At its host's wish."""


class Heartbeat(Struct, frozen=True, kw_only=True):
    status: WorkerStatus
    holdings: list[Report]
    """The last report on each sandbox of which the worker holds anything."""
    database_id: str | None
    layers: list[str] = []
    """The tenants' layers on its shelf."""
    leaving: bool = False


class Welcome(Struct, frozen=True):
    """The answer to a heartbeat."""

    database_id: str
    pool_size: int
    discard: list[str] = []
    """Those of the heartbeat's layers to which nothing refers any more."""
    root_certificate: str = ""
    worker_certificate: str = ""
    host_lists: dict[str, list[str]] = {}
    template_pools: dict[str, int] = {}
    """How many clones of which layers to keep ready."""
    lease_s: float = 0
    """From the sending of the heartbeat. The worker is not taken for lost before that is over."""
    answered_at: datetime | None = None
    disowned: dict[str, int] = {}
    """Holdings, each with its epoch, that the record does not have live on this worker."""
    is_drained: bool = False


class Noted(Struct, frozen=True):
    id: str
    sandbox_id: str
    at: datetime
    event: Activity


class ActivityBatch(Struct, frozen=True):
    items: list[Noted]
