"""Chooses a worker for an operation that needs a VM, whatever resource the operation is on.

A resource describes what it waits for as a `Demand`, and what it holds as a `Reservation`. The
scheduler answers a demand with `Place` or `GiveUpWaiting`. The choice is made from a view that may
be stale, so the store checks the limits again when it commits the reservation.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain.compatibility import loads, missing_features
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Capture, Failure
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import WorkerStatus
from sandlot_shared.protocol.wire import DEFAULT_TEMPLATE


class Origin(Struct, frozen=True):
    """The layer that a VM starts from."""

    layer_id: str
    worker_id: str
    """The worker that captured it."""
    capture: Capture
    memory: bool = True
    """Whether the memory is restored too, or the VM boots from the disk alone."""
    precopied_to: str | None = None
    """The worker that has fetched most of its bytes ahead."""


class LeftDisk(Struct, frozen=True):
    """The disk of a failed VM, which ties its successor to one worker."""

    worker_id: str | None
    """None if that worker is lost, and so no worker will do."""
    may_leave: bool = False
    """Whether another worker will do when that one is silent, draining or incompatible."""


class Holding(Struct, frozen=True):
    """What a sandbox that is to have another size holds already. Its demand takes over from it."""

    worker_id: str | None
    """None if it has no VM but only a left disk, which counts for the tenant alone."""
    size: Size
    memory: bool = False
    """Whether its memory would move with it to another worker."""


class Demand(Struct, frozen=True):
    """All that placement knows of an operation that waits for a worker. It is stored as JSON."""

    target_id: str
    operation_id: str
    tenant_id: str
    size: Size
    requested_at: datetime
    deadline: datetime
    origin: Origin | None = None
    template: str | None = None
    """The built-in template that the worker must have."""
    is_rescue: bool = False
    """It restarts a VM after a drain or a worker's loss: first, and despite any quota."""
    left_disk: LeftDisk | None = None
    disk_is_counted: bool = False
    """Whether the tenant's account already includes the disk."""
    holding: Holding | None = None
    volume_mib: int | None = None
    """The part of its size's disk that is for volumes. None if it mounts none."""
    traceparent: str | None = None


class Reservation(Struct, frozen=True):
    """What one resource holds: a slot, memory and disk on a worker, and the same of its quota."""

    tenant_id: str
    worker_id: str | None
    """None if there is no VM but only a left disk, which counts for the tenant alone."""
    size: Size
    checks_worker: bool = True
    """Whether taking it fails when the worker would be overbooked."""
    checks_quota: bool = True
    """Whether taking it fails when the tenant would be over its quota."""


class Place(Struct, frozen=True):
    """Start the waiting operation on this worker."""

    operation_id: str
    worker_id: str


class GiveUpWaiting(Struct, frozen=True):
    """Nothing fits. The waiting operation fails `at_once`, or else if its deadline has passed."""

    failure: Failure
    at_once: bool = False
    operation_id: str | None = None
    """If given, the command does nothing to any other operation."""

    def ends(self, demand: Demand | None, now: datetime) -> bool:
        if demand is None or self.operation_id not in (None, demand.operation_id):
            return False
        return self.at_once or now >= demand.deadline


class Worker(Struct, frozen=True):
    id: str
    status: WorkerStatus
    live: bool
    slots_used: int
    memory_used_mib: int
    draining: bool = False
    disk_used_mib: int = 0

    @property
    def memory_free_mib(self) -> int:
        return self.status.memory_mib - self.memory_used_mib


class Quota(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One tenant's limits in one region.

    A failed sandbox counts for its disk. A suspended one does not count at all.
    """

    sandboxes: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    volume_mib: int | None = None
    requests_per_s: float | None = None


class Account(Struct, frozen=True):
    """A tenant's quota, and how much of it is reserved."""

    quota: Quota = Quota()
    slots_used: int = 0
    memory_used_mib: int = 0
    disk_used_mib: int = 0


Holder = TypeVar("Holder", Worker, Account)


class NoRoom(Struct, frozen=True):
    failure: Failure
    hopeless: bool = False
    """Waiting cannot help, so the operation fails before its deadline."""


def turn_of(demand: Demand, account: Account) -> tuple[bool, int, datetime]:
    """The lowest goes first: rescues, then the tenant that holds least, so none starves another."""
    return not demand.is_rescue, account.slots_used, demand.requested_at


def after_placing(holder: Holder, demand: Demand) -> Holder:
    """The worker or the account, once it holds this VM too."""
    slots, memory_mib, disk_mib = _added(demand, holder)
    return replace(
        holder,
        slots_used=holder.slots_used + slots,
        memory_used_mib=holder.memory_used_mib + memory_mib,
        disk_used_mib=holder.disk_used_mib + disk_mib,
    )


def over_quota(demand: Demand, account: Account) -> NoRoom | None:
    if demand.is_rescue:
        return None
    quota, (slots, memory_mib, disk_mib) = account.quota, _added(demand, account)
    size = demand.size
    for limit, used, asked, whole, unit in (
        (quota.sandboxes, account.slots_used, slots, 1, "live sandboxes"),
        (quota.memory_mib, account.memory_used_mib, memory_mib, size.memory_mib, "MiB of memory"),
        (quota.disk_mib, account.disk_used_mib, disk_mib, size.disk_mib, "MiB of disk"),
    ):
        if limit is not None and used + asked > limit:
            message = f"the tenant's quota is {limit} {unit}; it has {used}, and this needs {asked}"
            hopeless = (whole if demand.holding else asked) > limit
            return NoRoom(Failure(Cause.QUOTA_EXCEEDED, message), hopeless)
    return None


def place(
    demand: Demand, workers: Sequence[Worker], holders: Collection[str] = ()
) -> Worker | NoRoom:
    """Of the workers with room, prefer one with a warm clone, then one with the origin's bytes,
    and then the one with most free memory.

    `holders` are the workers whose heartbeats list the origin's layer. A new layer is in no
    heartbeat yet, so without any holder the worker that captured it is preferred.
    """
    origin = demand.origin
    able = [each for each in workers if not origin or _restores(each, origin)]
    if (holding := demand.holding) and holding.worker_id:
        own = next((each for each in workers if each.id == holding.worker_id), None)
        if own and not _obstacle(demand, own, None):
            return own
        able = [each for each in workers if own and _can_take_over(each, own, holding.memory)]
    if origin and workers and not able:
        return NoRoom(_incompatible(origin.capture, workers), hopeless=True)

    def merit(worker: Worker) -> tuple[bool, bool, int]:
        has_bytes = demand.template in worker.status.prepared_templates
        if origin:
            has_bytes = worker.id in (origin.precopied_to, *(holders or [origin.worker_id]))
        return _has_warm_clone(demand, worker), has_bytes, worker.memory_free_mib

    able_ids, binding_disk = {each.id for each in able}, _binding_disk(demand, able)
    obstacles = {
        worker.id: _obstacle(demand, worker, binding_disk)
        if worker.id in able_ids
        else "unable to restore the snapshot"
        for worker in workers
    }
    if roomy := [worker for worker in workers if obstacles[worker.id] is None]:
        return max(roomy, key=merit)
    counts = ", ".join(f"{count} {why}" for why, count in Counter(obstacles.values()).items())
    return NoRoom(Failure(Cause.NO_CAPACITY, f"no worker had room: {counts or 'none has joined'}"))


def never_fits(size: Size, template: str | None, workers: Sequence[Worker]) -> str | None:
    """Why no known worker could run such a VM even when empty, naming the field and the limit.

    The api asks before there is an operation, so this takes two fields of a `Demand`.
    """
    if not workers or any(_suits(size, template, worker) for worker in workers):
        return None
    templates = sorted({name for worker in workers for name in worker.status.templates})
    if template is not None and template not in templates:
        return f"template: there is none called {template}; there is {', '.join(templates)}"
    for field in Size.__struct_fields__:
        asked = getattr(size, field)
        limit = max(getattr(worker.status.largest, field) for worker in workers)
        if asked > limit:
            return f"{field}: {asked} is more than any worker can give; the limit is {limit}"
    return "no single worker can give this template with these cpus, memory_mib and disk_mib"


def _has_warm_clone(demand: Demand, worker: Worker) -> bool:
    if origin := demand.origin:
        return origin.memory and origin.layer_id in worker.status.pooled_layers
    own_size = replace(demand.size, disk_mib=demand.size.disk_mib - (demand.volume_mib or 0))
    is_pooled = demand.template == DEFAULT_TEMPLATE and own_size == Size()
    return is_pooled and worker.status.pool_ready > 0


def _suits(size: Size, template: str | None, worker: Worker) -> bool:
    largest = worker.status.largest
    return (
        (template is None or template in worker.status.templates)
        and size.cpus <= largest.cpus
        and size.memory_mib <= largest.memory_mib
        and size.disk_mib <= largest.disk_mib
    )


def _restores(worker: Worker, origin: Origin) -> bool:
    if origin.memory:
        return loads(origin.capture, worker.status)
    return origin.capture.architecture == worker.status.architecture


def _can_take_over(worker: Worker, own: Worker, memory: bool) -> bool:
    if memory:
        return loads(own.status, worker.status)
    return own.status.architecture == worker.status.architecture


def _incompatible(capture: Capture, workers: Sequence[Worker]) -> Failure:
    if lacks := [names for each in workers if (names := missing_features(capture, each.status))]:
        fewest = min(lacks, key=len)
        message = (
            f"its guest had CPU features that the closest worker lacks: {', '.join(fewest)}; "
            "add a worker that has them, or boot from the disk alone with memory: false"
        )
    elif any(worker.status.architecture == capture.architecture for worker in workers):
        message = (
            f"its memory needs a worker with {capture.platform} ({capture.compatibility}); "
            "add one, or boot from the disk alone with memory: false"
        )
    else:
        message = (
            f"it needs an {capture.architecture} worker, with {capture.platform} for its memory"
        )
    return Failure(Cause.SNAPSHOT_INCOMPATIBLE, f"no worker can restore the snapshot: {message}")


def _binding_disk(demand: Demand, able: Sequence[Worker]) -> LeftDisk | None:
    """A restore stays on the left disk's worker while that worker is usable.

    If the restore then fails, the caller can still boot from that disk.
    """
    disk = demand.left_disk
    if disk is None or not disk.may_leave:
        return disk
    is_usable = any(each.id == disk.worker_id and each.live and not each.draining for each in able)
    return disk if is_usable else None


def _obstacle(demand: Demand, worker: Worker, binding_disk: LeftDisk | None) -> str | None:
    if binding_disk and worker.id != binding_disk.worker_id:
        return "without the failed sandbox's disk" if not demand.holding else "without its disk"
    if not worker.live:
        return "not answering"
    if worker.draining:
        return "being drained"
    if not _suits(demand.size, demand.template, worker):
        return "unfit for this template or size"
    if demand.volume_mib is not None and not worker.status.mounts_volumes:
        return "of a release without volumes"
    if (health := worker.status.health) and health.pressure:
        return f"short of {health.pressure} on its host"
    slots, memory_mib, disk_mib = _added(demand, worker)
    if worker.slots_used + slots > worker.status.slots:
        return "out of slots"
    if memory_mib > worker.memory_free_mib:
        return "out of memory"
    lent_mib = worker.status.disk_mib
    if lent_mib is not None and worker.disk_used_mib + disk_mib > lent_mib:
        return "out of disk"
    return None


def _added(demand: Demand, holder: Worker | Account) -> tuple[int, int, int]:
    """The slots, memory and disk that the demand adds to what the worker or the account holds."""
    size, holding, is_account = demand.size, demand.holding, isinstance(holder, Account)
    if (
        holding
        and holding.worker_id
        and (isinstance(holder, Account) or holder.id == holding.worker_id)
    ):
        return 0, size.memory_mib - holding.size.memory_mib, size.disk_mib - holding.size.disk_mib
    counted_mib = (holding or demand).size.disk_mib if is_account and demand.disk_is_counted else 0
    return 1, size.memory_mib, size.disk_mib - counted_mib
