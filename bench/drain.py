"""How long calls wait while a drain moves their sandbox, beside the same on an earlier commit."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from bench.bucket import change_memory, roomy_sandbox
from bench.samples import Samples, alternating
from bench.stack import Stack
from sandlot import Sandbox

CHANGED_MIB = 1024
_PAUSE_S = 0.05
# A call has waited if it took this many times as long as one before the drain.
_WAITED = 10


def measure(samples: Samples, current: Stack, before: Stack, rounds: int) -> None:
    stacks = {"this commit": current, "before": before}
    with ExitStack() as cleanup:
        boxes = {name: roomy_sandbox(stack) for name, stack in stacks.items()}
        for name, stack in stacks.items():
            cleanup.enter_context(stack.second_worker())
            # Untimed: a sandbox's first move also copies its template.
            _drain(Samples(), name, stack, boxes[name])
        for name in alternating(stacks, rounds):
            change_memory(boxes[name], CHANGED_MIB)
            _drain(samples, name, stacks[name], boxes[name])
    for figure in ("calls waited, in all", "the longest call"):
        samples.compare(f"this commit: {figure}", f"before: {figure}", at_most=0.2)
    samples.compare("this commit: the whole move", "before: the whole move")


def _drain(samples: Samples, name: str, stack: Stack, box: Sandbox) -> None:
    *_, placed = box.events(type="sandbox.placed")
    worker_id, cursor = placed.data["worker_id"], stack.client.event_cursor()
    usual_ms = statistics.median(_call_ms(box) for _ in range(9))
    calls_ms = []
    with ThreadPoolExecutor(1) as thread:
        draining = thread.submit(stack.cli, "admin", "drain", worker_id)
        while not draining.done():
            calls_ms.append(_call_ms(box))
            time.sleep(_PAUSE_S)
    draining.result()
    stack.cli("admin", "drain", worker_id, "--undo")
    began, *_, woken = box.events(type=["operation.requested", "sandbox.woken"], cursor=cursor)
    assert woken.type == "sandbox.woken", "the sandbox was not moved"
    samples.add(f"{name}: the whole move", (woken.time - began.time).total_seconds() * 1000)
    samples.add(f"{name}: the longest call", max(calls_ms))
    waited_ms = sum(each for each in calls_ms if each > _WAITED * usual_ms)
    samples.add(f"{name}: calls waited, in all", waited_ms)


def _call_ms(box: Sandbox) -> float:
    began = time.perf_counter()
    box.run(["true"], check=True)
    return (time.perf_counter() - began) * 1000
