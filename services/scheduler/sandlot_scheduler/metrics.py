"""The region's metrics. Each scheduler counts the events that it was first to relay."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import FAULT, Cause
from sandlot_shared.domain.placement import Worker
from sandlot_shared.store import Store
from sandlot_shared.store.config import webhooks
from sandlot_shared.store.log import outbox
from sandlot_shared.store.projections import operations, queue
from sandlot_shared.store.state import backups, checkpoints, clear_layers, workers

_MIB = 2**20

_LATENCY_BUCKETS_S = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 900]
_GAUGES = {
    "sandlot.queue.depth": ("", "Sandboxes that wait for capacity"),
    "sandlot.outbox.lag": ("s", "The age of the oldest event that is not yet on the bus"),
    "sandlot.workers.live": ("", "Workers that answer"),
    "sandlot.slots.used": ("", "Sandboxes that hold a worker"),
    "sandlot.pool.ready": ("", "Clones in the warm pools"),
    "sandlot.pool.target": ("", "Clones that the warm pools should have"),
    "sandlot.checkpoint.age": ("s", "The age of the oldest change that waits for a checkpoint"),
    "sandlot.layers.unencrypted": ("", "Layers of an earlier release that are yet to be encrypted"),
    "sandlot.backup.age": ("s", "The age of the oldest backup that has not been released"),
    "sandlot.webhook.lag": ("s", "The age of the oldest event that a webhook has yet to pass"),
    "sandlot.worker.disk.free": ("By", "Of the datastore or the disk under it, whichever has less"),
    "sandlot.worker.disk.total": ("By", "The size of that file system"),
    "sandlot.worker.memory.available": ("By", "What the host could still give to guests"),
    "sandlot.worker.memory.total": ("By", "The host's memory"),
    "sandlot.worker.pressure": ("", "1 while it is too short of the resource to take sandboxes"),
    "sandlot.worker.store.up": ("", "1 while its snapshotter can use the object store"),
}

# A gauge's name, its value and its labels.
_Reading = tuple[str, float, dict[str, str]]


class Metrics:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._ended: list[str] = []
        self._readings: dict[str, list[Observation]] = {}
        meter = metrics.get_meter("sandlot")
        self._latency = meter.create_histogram(
            "sandlot.operation.duration",
            "s",
            "From an operation's request to its end",
            explicit_bucket_boundaries_advisory=_LATENCY_BUCKETS_S,
        )
        self._creates = meter.create_counter("sandlot.creates", "", "Creates, by their source")
        self._failures = meter.create_counter("sandlot.failures", "", "Failed sandboxes, by cause")
        self._denials = meter.create_counter("sandlot.egress.denials", "", "Recorded denials")
        self._failed_operations = meter.create_counter(
            "sandlot.operation.failures", "", "Failed operations, by cause"
        )
        self._holds = meter.create_counter("sandlot.holds", "", "Sandboxes frozen by a shortage")
        # Prometheus sees no increase in a series whose first sample is already 1.
        for cause in Cause:
            self._failed_operations.add(0, _labels_of(cause))
        for cause in (Cause.HOST_DISK_FULL, Cause.HOST_OUT_OF_MEMORY):
            self._holds.add(0, {"cause": cause.value})
        self._denials.add(0)
        self._creates.add(0, {"source": "warm_pool"})
        for name, (unit, description) in _GAUGES.items():
            meter.create_observable_gauge(name, [self._reader(name)], unit, description)

    def count(self, relayed: list[events.Recorded]) -> None:
        for event in (each.event for each in relayed):
            if isinstance(event, events.OperationEnded):
                self._ended.append(event.operation_id)
            if isinstance(event, events.OperationFailed):
                self._failed_operations.add(1, _labels_of(event.failure.cause))
            elif isinstance(event, events.SandboxHeld):
                self._holds.add(1, {"cause": event.failure.cause.value})
            elif isinstance(event, events.SandboxCreated):
                self._creates.add(1, {"source": event.source})
            elif isinstance(event, events.SandboxFailed):
                self._failures.add(1, {"cause": event.failure.cause.value})
            elif isinstance(event, events.EgressDenied):
                self._denials.add(1)

    async def measure(self) -> None:
        """If the database does not answer, the gauges are left out rather than kept stale."""
        try:
            await self._time_operations()
            self._readings = await self._read_gauges()
        except Exception:
            self._readings = {}
            raise

    async def _time_operations(self) -> None:
        ended = self._ended[:]
        for each in await operations.load_many(self._store, ended):
            labels = {"kind": each.kind, "state": each.state}
            labels["source"] = (each.result or {}).get("source", "")
            lasted = (each.finished_at or each.created_at) - each.created_at
            self._latency.record(max(lasted.total_seconds(), 0), labels)
        del self._ended[: len(ended)]

    async def _read_gauges(self) -> dict[str, list[Observation]]:
        fleet = await workers.list_workers(self._store)
        live = [each.status for each in fleet if each.live]
        of_region = {
            "sandlot.queue.depth": await queue.count_waiting(self._store),
            "sandlot.outbox.lag": await outbox.lag_s(self._store),
            "sandlot.workers.live": len(live),
            "sandlot.slots.used": sum(each.slots_used for each in fleet),
            "sandlot.pool.ready": sum(each.pool_ready for each in live),
            "sandlot.pool.target": sum(each.pool_target for each in live),
            "sandlot.checkpoint.age": await checkpoints.oldest_unsaved_s(self._store),
            "sandlot.layers.unencrypted": await clear_layers.count(self._store),
            "sandlot.backup.age": await backups.oldest_age_s(self._store),
        }
        readings = defaultdict(list, {name: [Observation(n)] for name, n in of_region.items()})
        for state, lag_s in (await webhooks.lag_by_state(self._store)).items():
            readings["sandlot.webhook.lag"].append(Observation(lag_s, {"state": state}))
        for worker in (each for each in fleet if each.live):
            for name, value, labels in _readings_of(worker):
                readings[name].append(Observation(value, labels | {"worker": worker.id}))
        return readings

    def _reader(self, name: str) -> Callable[[CallbackOptions], Iterator[Observation]]:
        def read(_: CallbackOptions) -> Iterator[Observation]:
            yield from self._readings.get(name, ())

        return read


def _labels_of(cause: Cause) -> dict[str, str]:
    return {"cause": cause.value, "fault": FAULT[cause]}


def _readings_of(worker: Worker) -> Iterator[_Reading]:
    yield "sandlot.worker.store.up", int(worker.status.store_error is None), {}
    if health := worker.status.health:
        yield "sandlot.worker.disk.free", health.disk_free_mib * _MIB, {}
        yield "sandlot.worker.disk.total", health.disk_total_mib * _MIB, {}
        yield "sandlot.worker.memory.available", health.memory_available_mib * _MIB, {}
        yield "sandlot.worker.memory.total", health.memory_total_mib * _MIB, {}
        for resource in ("disk", "memory"):
            yield (
                "sandlot.worker.pressure",
                int(health.pressure == resource),
                {"resource": resource},
            )
