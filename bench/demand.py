"""A stream of creates from a template that has no pool set, until its pool has gone again."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox

# Shorter than the default, so that the section need not wait two minutes for the pool to go.
WINDOW_S = 45

_MEAN_GAP_S = 2
_WARMING_S, _COUNTED_S = 60, 40


def measure(samples: Samples, stack: Stack) -> None:
    """`stack` has no pool for `base`, and a window of `WINDOW_S`."""
    stack.client.templates.build("app", image="base")

    def create() -> bool:
        started = time.perf_counter()
        with Sandbox.create("app", client=stack.client) as box:
            box.run(["true"], check=True)
            samples.add(
                f"demand, {box.source}: create + true", (time.perf_counter() - started) * 1e3
            )
            return box.source == "warm_pool"

    chance, begun, counted = random.Random(1), time.monotonic(), []
    with ThreadPoolExecutor(16) as clients:
        early = []
        while (elapsed_s := time.monotonic() - begun) < _WARMING_S + _COUNTED_S:
            (early if elapsed_s < _WARMING_S else counted).append(clients.submit(create))
            time.sleep(chance.expovariate(1 / _MEAN_GAP_S))
    for name, creates, target in ("in the first minute", early, 0), ("after it", counted, 0.9):
        share = sum(each.result() for each in creates) / len(creates)
        samples.judge(f"demand: share of {len(creates)} from a pool {name}", share, at_least=target)
    time.sleep(WINDOW_S + 5)
    samples.judge("demand: VMs left a window after the last create", len(stack.vmm_pids()))
