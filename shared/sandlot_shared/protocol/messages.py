"""The messages between the scheduler and the workers: orders, reports and heartbeats."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from sandlot_shared.domain.events import Activity, Capture, Failure
from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.wire import DEFAULT_TEMPLATE, NO_NETWORK, NetworkPolicy, Source


class Phase(StrEnum):
    """The state of a sandbox's VM on its worker."""

    RUNNING = "running"
    PAUSED = "paused"
    FROZEN = "frozen"
    """Paused for a suspend. Calls wait until the suspend has succeeded or failed."""
    STOPPED = "stopped"
    """The VM has ended, but its disk may still be there."""
    GONE = "gone"


class Start(Struct, frozen=True, kw_only=True):
    """What a VM starts from: the first that is set of `layer_id`, `disk_of` and `recipe`.

    `disk_of` names an instance that has ended, or that is to sync and make way for a restart. If
    none is set, the VM starts from `template`.
    """

    layer_id: str | None = None
    disk_of: str | None = None
    memory: bool = True
    new_identity: bool = False
    recipe: Recipe | None = None
    is_create: bool = False
    is_from_template: bool = False
    """Whether this is a create, and its layer is a version of a tenant's template."""
    entrypoint: bool = False
    """Whether to start the entrypoint that is on the disk, if there is one."""
    template: str = DEFAULT_TEMPLATE
    mounted_volumes: int = 0
    """How many of the order's volumes, from the first, the layer's memory has mounted already."""

    @property
    def brings_state(self) -> bool:
        return bool(self.layer_id or self.disk_of)

    @property
    def is_replacement(self) -> bool:
        """Whether the sandbox has earlier state, to which it returns if this start is not recorded.

        No call may then enter the new VM until a later order confirms it. A create needs no such
        wait, since the api sends no call before the sandbox is recorded as running.
        """
        return self.brings_state and not self.is_create


class VolumeOrder(Struct, frozen=True, kw_only=True):
    """A volume of a sandbox. Its place among the order's volumes is its drive's number."""

    volume_id: str
    path: str
    size_mib: int
    """If the layer's disk is smaller, a writer's file system grows to this when it is mounted."""
    read_only: bool = False
    layer_id: str | None = None
    """Its newest stored layer: what a start begins with, and the parent of its next capture.

    Without one, a start makes an empty file system. A start with `disk_of` keeps the ended
    instance's volumes instead, with what was not committed.
    """
    capture: str | None = None
    """If set, the worker captures the volume as a layer with this id, which has only a disk.

    With the order's own `capture`, all are of one moment. Without it, this also works on the
    volumes of an instance that has ended.
    """


class Order(Struct, frozen=True, kw_only=True):
    """The desired state of a sandbox on a worker.

    It names a phase to reach and not a step to take, so it is safe to repeat or skip an order.
    """

    sandbox_id: str
    """Or the id of a build's VM, which a worker treats as a sandbox."""
    epoch: int
    version: int
    goal: Phase
    size: Size
    tenant_id: str = ""
    instance: str | None = None
    """Identifies the VM: the id of the operation that started it."""
    start: Start | None = None
    """How to start the instance. The sandbox's other instances are kept in case the start fails.

    Without it, the worker destroys the other instances. If it lacks this one, it reports the loss
    and never starts a blank VM.
    """
    capture: str | None = None
    """If set, the worker captures the instance as a layer with this id."""
    captures_memory: bool = True
    is_checkpoint: bool = False
    is_forced: bool = False
    """Commit the volumes even if the guest cannot sync them, as for a timer or a rollback."""
    min_idle_s: float | None = None
    """Refuse the capture, or the delete, if there has been activity in this time."""
    last_stored: tuple[str, str] | None = None
    """An instance and its newest stored layer, which its next capture may use as its parent."""
    volumes: tuple[VolumeOrder, ...] = ()
    network: NetworkPolicy = NO_NETWORK
    record: bool = False
    """Whether the worker reports what the sandbox's commands print."""
    needs_lease: bool = False
    """The sandbox restarts elsewhere if this worker is lost, so it may run only under a lease."""
    sent_at: datetime | None = None
    sealed_env: bytes | None = None
    operation_id: str | None = None
    database_id: str = ""
    traceparent: str | None = None

    @property
    def rank(self) -> tuple[int, int]:
        return self.epoch, self.version

    @property
    def captures_volumes(self) -> bool:
        return any(each.capture for each in self.volumes)


def dismissal(vm_id: str, epoch: int, version: int) -> Order:
    """The order to destroy all that a worker holds under this id."""
    return Order(sandbox_id=vm_id, epoch=epoch, version=version, goal=Phase.GONE, size=Size())


class Report(Struct, frozen=True, kw_only=True):
    """A sandbox's phase after the worker has applied the order of this epoch and version."""

    sandbox_id: str
    epoch: int
    version: int
    phase: Phase
    instance: str | None = None
    failure: Failure | None = None
    source: Source | None = None
    capture: Capture | None = None
    volume_layers: tuple[str, ...] | None = None
    """Once the order's volumes are captured, the new layers. An unchanged volume needs none."""
    is_synced: bool = True
    """False if the guest could not write out its files before those volumes were captured."""
    lacks_layer: bool = False
    lacks_volume_layer: str | None = None
    """With `lacks_layer`, the id of the missing layer, if it is a volume's."""
    idle_s: float = 0
    """How long the sandbox has been idle. Set only in a heartbeat."""
    is_changed: bool = False
    """Whether the guest has done work since its newest capture. Set only in a heartbeat."""
    held: Failure | None = None
    """Why the worker has frozen the VM on its own: the host is short of disk or memory."""
    traceparent: str | None = None

    @property
    def rank(self) -> tuple[int, int]:
        return self.epoch, self.version


class HostHealth(Struct, frozen=True, kw_only=True):
    """The disk and memory that a worker's host really has left, regardless of reservations."""

    disk_free_mib: int
    disk_total_mib: int
    """Both describe the worker's datastore or the disk under it, whichever has less free space."""
    memory_available_mib: int
    memory_total_mib: int
    pressure: Literal["disk", "memory"] | None = None
    """The resource that the host is so short of that it takes no more sandboxes."""


class WorkerStatus(Struct, frozen=True, kw_only=True):
    address: str
    vmm: str
    vmm_version: str
    accelerator: str
    architecture: str
    cpu: str
    choice_reason: str = ""
    compatibility: str
    cpu_features: str = ""
    former_compatibilities: tuple[str, ...] = ()
    slots: int
    memory_mib: int
    """The total memory that sandboxes may reserve, including overcommit."""
    largest: Size
    templates: tuple[str, ...]
    """The built-in templates that it knows."""
    prepared_templates: tuple[str, ...] = (DEFAULT_TEMPLATE,)
    """Those of them that it need not build first."""
    pool_ready: int
    pool_target: int
    pooled_layers: tuple[str, ...] = ()
    """The layers of the templates that have a clone ready. Each clone takes a slot."""
    public_layers: tuple[str, ...] = ()
    draining: bool = False
    """Whether the worker's own host has asked for a drain."""
    disk_mib: int | None = None
    """The total disk space that sandboxes may reserve, including overcommit."""
    health: HostHealth | None = None
    store_error: str | None = None
    """Why its snapshotter cannot use the object store."""
    encrypts_layers: bool = False
    """False for a worker of an earlier release, which can run while a fleet is upgraded."""
    mounts_volumes: bool = False
    """Likewise. Such a worker would ignore an order's volumes."""


class Heartbeat(Struct, frozen=True, kw_only=True):
    status: WorkerStatus
    holdings: list[Report]
    """The latest report on each sandbox of which the worker has a VM or a disk."""
    database_id: str | None
    layers: list[str] = []
    """The tenants' layers in its layer cache."""
    starting: dict[str, tuple[int, int]] = {}
    """The order's rank for each VM whose start has no answer yet, such as one that is building."""
    cached_tenants: list[str] = []
    """The tenants that have entries in its build cache. An empty id stands for unknown ones."""
    leaving: bool = False


class HeartbeatReply(Struct, frozen=True):
    """The scheduler's reply to a heartbeat: the worker's lease and its configuration."""

    database_id: str
    pool_size: int
    discard: list[str] = []
    """The heartbeat's layers to which nothing refers any more, and which the worker may delete."""
    erased_tenants: list[str] = []
    """Those of the heartbeat's `cached_tenants` whose entries the worker must delete."""
    root_certificate: str = ""
    worker_certificate: str = ""
    host_lists: dict[str, list[str]] = {}
    template_pools: dict[str, int] = {}
    """How many clones to keep ready, by layer id. The pools of other layers follow demand."""
    lease_s: float = 0
    """The lease, counted from the heartbeat's sending. The worker is not marked lost within it."""
    answered_at: datetime | None = None
    disowned: dict[str, int] = {}
    """The epochs of reported sandboxes that the database does not have live on this worker."""
    open_commands: dict[str, list[str]] = {}
    """For each sandbox, the commands whose entries in the record still wait for a report."""
    is_drained: bool = False
    is_revoked: bool = False
    """If so, the reply holds nothing else, and no later one will."""


class ActivityEvent(Struct, frozen=True):
    id: str
    sandbox_id: str
    at: datetime
    event: Activity
    actor: str | None = None
    """Only the api sets it. In a worker's message it is ignored."""


class ActivityBatch(Struct, frozen=True):
    items: list[ActivityEvent]
    command_reports: list[bytes] = []
    """Each is encrypted. They go into the record, and never into the history."""
