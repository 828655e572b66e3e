"""Where a warm create's milliseconds go, by the stack's own traces."""

import time
from itertools import pairwise

import tenacity

from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox

# Each step ends where the named span starts or ends, and the last back in the client.
_STEPS = (
    ("SDK and HTTP, to the route", "api.create_sandbox", "start"),
    ("authenticate, validate", "store.append", "start"),
    ("record the request", "store.append", "end"),
    ("relay early, JetStream, choose a worker", "scheduler.place", "start"),
    ("record the placement", "scheduler.order", "start"),
    ("order over JetStream", "vm.launch", "start"),
    ("claim the clone, which was woken meanwhile", "vm.launch", "end"),
    ("egress, the worker's record, report over JetStream", "scheduler.record", "start"),
    ("record and number the outcome", "scheduler.record", "end"),
    ("JetStream, answer", None, None),
)


def measure(samples: Samples, stack: Stack, spans: list, rounds: int) -> None:
    """`stack` exports into `spans`."""
    windows = []
    for _ in range(rounds):
        stack.wait_for_pool()
        began_ns = time.time_ns()
        with Sandbox.create(client=stack.client):
            windows.append((began_ns, time.time_ns()))
    for began_ns, ended_ns in windows:
        moments = [began_ns, *_moments(spans, began_ns, ended_ns), ended_ns]
        for number, (start_ns, end_ns) in enumerate(pairwise(moments)):
            samples.add(f"traced create, {number}: {_STEPS[number][0]}", (end_ns - start_ns) / 1e6)
        samples.add("traced create, all", (ended_ns - began_ns) / 1e6)


@tenacity.retry(wait=tenacity.wait_fixed(0.5), stop=tenacity.stop_after_delay(30), reraise=True)
def _moments(spans: list, began_ns: int, ended_ns: int) -> list[int]:
    """Spans are exported in batches, seconds later."""
    within = (each for each in spans if began_ns <= each.start_time_unix_nano <= ended_ns)
    latest_first = sorted(within, key=lambda each: -each.start_time_unix_nano)
    first = {each.name: each for each in latest_first}
    return [getattr(first[name], f"{edge}_time_unix_nano") for _, name, edge in _STEPS[:-1]]
