"""E2B's `Sandbox.create()` beside the native one, both from the warm pool."""

from bench.samples import Samples
from bench.stack import Stack
from bench.timed_program import timed_program
from sandlot import Sandbox
from scripts.e2b_clients import python_of

_PROGRAM = """
import sys, time, e2b
for _ in sys.stdin:
    began = time.perf_counter()
    box = e2b.Sandbox.create()
    taken_s = time.perf_counter() - began
    box.kill()
    print(taken_s, flush=True)
"""


def measure(samples: Samples, stack: Stack, rounds: int) -> None:
    for client in ("baseline", "newest"):
        name, native = f"E2B create, {client} SDK", f"native create, beside E2B's {client} SDK"
        with timed_program(python_of(client), _PROGRAM, stack.variables) as time_create:
            for _ in range(rounds):
                stack.wait_for_pool()
                samples.add(name, *time_create())
                stack.wait_for_pool()
                with samples.timing(native) as lap, Sandbox.create(client=stack.client):
                    lap()
        samples.compare(name, native, at_most=1.3)
