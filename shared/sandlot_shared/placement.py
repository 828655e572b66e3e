"""Which worker a sandbox goes to. Pure: the store checks the choice again as it commits."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime

from msgspec import Struct

from sandlot_shared.errors import Cause
from sandlot_shared.events import Capture, Failure, Spec
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.lifecycle.state import Pending
from sandlot_shared.messages import WorkerStatus
from sandlot_shared.sizes import Size


class Worker(Struct, frozen=True):
    id: str
    status: WorkerStatus
    live: bool
    slots_used: int
    memory_used_mib: int
    draining: bool = False

    @property
    def memory_free_mib(self) -> int:
        return self.status.memory_mib - self.memory_used_mib


class Quota(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Of one tenant in one region. Suspended sandboxes count for nothing."""

    sandboxes: int | None = None
    memory_mib: int | None = None
    requests_per_s: float | None = None


class Account(Struct, frozen=True):
    quota: Quota = Quota()
    slots_used: int = 0
    memory_used_mib: int = 0


class NoRoom(Struct, frozen=True):
    failure: Failure
    hopeless: bool = False


def turn_of(sandbox: Sandbox, account: Account) -> tuple[bool, int, datetime]:
    """The lowest goes first: rescues, then the tenant that holds least, so none starves another."""
    waiting = sandbox.operations[0]
    return not waiting.is_rescue, account.slots_used, waiting.requested_at


def over_quota(sandbox: Sandbox, account: Account) -> NoRoom | None:
    quota, memory_mib = account.quota, sandbox.spec.size.memory_mib
    for limit, used, asked, unit in (
        (quota.sandboxes, account.slots_used, 1, "live sandboxes"),
        (quota.memory_mib, account.memory_used_mib, memory_mib, "MiB of memory"),
    ):
        if limit is not None and used + asked > limit and not sandbox.operations[0].is_rescue:
            message = f"the tenant's quota is {limit} {unit}; it has {used}, and this needs {asked}"
            return NoRoom(Failure(Cause.QUOTA_EXCEEDED, message), hopeless=asked > limit)
    return None


def place(
    sandbox: Sandbox, workers: Sequence[Worker], holders: Collection[str] = ()
) -> Worker | NoRoom:
    """For the operation that waits: of the workers with room, the one that has the snapshot's
    bytes, else one with a warm clone, else the one with most free memory.

    `holders` have said that they have the bytes. Without any, they may be too new to be told of.
    """
    pending = sandbox.operations[0]
    origin = sandbox.origin_of(pending)
    able = {each.id for each in workers if not origin or _restores(each, origin.capture, pending)}
    if origin and workers and not able:
        return NoRoom(_incompatible(origin.capture, workers), hopeless=True)

    def merit(worker: Worker) -> tuple[bool, int]:
        if origin:
            return worker.id in (holders or [origin.worker_id]), worker.memory_free_mib
        return sandbox.spec.size == Size() and worker.status.pool_ready > 0, worker.memory_free_mib

    obstacles = {
        worker.id: _obstacle(sandbox, worker)
        if worker.id in able
        else "unable to restore the snapshot"
        for worker in workers
    }
    if roomy := [worker for worker in workers if obstacles[worker.id] is None]:
        return max(roomy, key=merit)
    counts = ", ".join(f"{count} {why}" for why, count in Counter(obstacles.values()).items())
    return NoRoom(Failure(Cause.NO_CAPACITY, f"no worker had room: {counts or 'none has joined'}"))


def never_fits(spec: Spec, workers: Sequence[Worker]) -> str | None:
    """Why no known worker could run this even when empty, naming the field and the limit."""
    if not workers or any(_suits(spec, worker) for worker in workers):
        return None
    templates = sorted({name for worker in workers for name in worker.status.templates})
    if _needs_built_in(spec) and spec.template not in templates:
        return f"template: there is none called {spec.template}; there is {', '.join(templates)}"
    for field in Size.__struct_fields__:
        asked = getattr(spec.size, field)
        limit = max(getattr(worker.status.largest, field) for worker in workers)
        if asked > limit:
            return f"{field}: {asked} is more than any worker can give; the limit is {limit}"
    return "no single worker can give this template with these cpus, memory_mib and disk_mib"


def suits_pool(spec: Spec) -> bool:
    """Whether a clone of the built-in template's warm pool can become this sandbox."""
    return _needs_built_in(spec) and spec.size == Size()


def _needs_built_in(spec: Spec) -> bool:
    return not (spec.template_version or spec.recipe or spec.snapshot_id or spec.parent_id)


def _suits(spec: Spec, worker: Worker) -> bool:
    size, largest = spec.size, worker.status.largest
    return (
        (spec.template in worker.status.templates or not _needs_built_in(spec))
        and size.cpus <= largest.cpus
        and size.memory_mib <= largest.memory_mib
        and size.disk_mib <= largest.disk_mib
    )


def _restores(worker: Worker, capture: Capture, pending: Pending) -> bool:
    if pending.options.memory:
        return capture.compatibility == worker.status.compatibility
    return capture.architecture == worker.status.architecture


def _incompatible(capture: Capture, workers: Sequence[Worker]) -> Failure:
    if any(worker.status.architecture == capture.architecture for worker in workers):
        message = (
            f"its memory needs a worker with {capture.platform} ({capture.compatibility}); "
            "add one, or boot from the disk alone with memory: false"
        )
    else:
        message = (
            f"it needs an {capture.architecture} worker, with {capture.platform} for its memory"
        )
    return Failure(Cause.SNAPSHOT_INCOMPATIBLE, f"no worker can restore the snapshot: {message}")


def _obstacle(sandbox: Sandbox, worker: Worker) -> str | None:
    spec = sandbox.spec
    gives_disk_up = sandbox.is_lost and sandbox.operations[0].kind == "rollback"
    if sandbox.instance and worker.id != sandbox.worker_id and not gives_disk_up:
        return "without the failed sandbox's disk"
    if not worker.live:
        return "not answering"
    if worker.draining:
        return "being drained"
    if not _suits(spec, worker):
        return "unfit for this template or size"
    if worker.slots_used >= worker.status.slots:
        return "out of slots"
    if spec.size.memory_mib > worker.memory_free_mib:
        return "out of memory"
    return None
