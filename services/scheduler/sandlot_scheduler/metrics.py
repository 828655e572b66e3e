"""The region's metrics. Each scheduler counts the events that it was first to relay."""

from collections.abc import Callable, Iterator

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from sandlot_shared import events
from sandlot_shared.store import Store, history, sandboxes, workers

_LATENCY_BUCKETS_S = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 900]
_GAUGES = {
    "sandlot.queue.depth": ("", "Sandboxes that wait for capacity"),
    "sandlot.outbox.lag": ("s", "The age of the oldest event that is not yet on the bus"),
    "sandlot.workers.live": ("", "Workers that answer"),
    "sandlot.slots.used": ("", "Sandboxes that hold a worker"),
    "sandlot.pool.ready": ("", "Clones in the warm pools"),
    "sandlot.pool.target": ("", "Clones that the warm pools should have"),
}


class Metrics:
    def __init__(self, store: Store, published: Callable[[], int]) -> None:
        self._store = store
        self._published = published
        self._ended: list[str] = []
        self._readings: dict[str, float] = {}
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
        self._denials.add(0)
        self._creates.add(0, {"source": "warm_pool"})
        for name, (unit, description) in _GAUGES.items():
            meter.create_observable_gauge(name, [self._reader(name)], unit, description)

    def count(self, relayed: list[events.Recorded]) -> None:
        for event in (each.event for each in relayed):
            if isinstance(event, events.OperationEnded):
                self._ended.append(event.operation_id)
            elif isinstance(event, events.SandboxCreated):
                self._creates.add(1, {"source": event.source})
            elif isinstance(event, events.SandboxFailed):
                self._failures.add(1, {"cause": event.failure.cause.value})
            elif isinstance(event, events.EgressDenied):
                self._denials.add(1)

    async def measure(self) -> None:
        """While the database is silent, the gauges are absent rather than stale."""
        try:
            await self._time_operations()
            self._readings = await self._read_gauges()
        except Exception:
            self._readings = {}
            raise

    async def _time_operations(self) -> None:
        ended = self._ended[:]
        for each in await sandboxes.operations(self._store, ended):
            labels = {"kind": each.kind, "state": each.state}
            labels["source"] = (each.result or {}).get("source", "")
            lasted = (each.finished_at or each.created_at) - each.created_at
            self._latency.record(max(lasted.total_seconds(), 0), labels)
        del self._ended[: len(ended)]

    async def _read_gauges(self) -> dict[str, float]:
        fleet = await workers.list_workers(self._store)
        live = [each.status for each in fleet if each.live]
        return {
            "sandlot.queue.depth": await sandboxes.count_waiting(self._store),
            "sandlot.outbox.lag": await history.outbox_lag_s(self._store, self._published()),
            "sandlot.workers.live": len(live),
            "sandlot.slots.used": sum(each.slots_used for each in fleet),
            "sandlot.pool.ready": sum(each.pool_ready for each in live),
            "sandlot.pool.target": sum(each.pool_target for each in live),
        }

    def _reader(self, name: str) -> Callable[[CallbackOptions], Iterator[Observation]]:
        def read(_: CallbackOptions) -> Iterator[Observation]:
            if (value := self._readings.get(name)) is not None:
                yield Observation(value)

        return read
