"""A suspend and a cold wake beside the same on the released commit, which did not encrypt."""

from contextlib import ExitStack

from bench.samples import Samples, alternating
from bench.stack import Stack
from bench.timed_program import timed_program

_CHANGED_MIB = 20
# Each sample is one step: a suspend, then a wake, and so on. Random bytes do not compress, so they
# give the cipher the most work.
_PROGRAM = f"""
import sys, time
from sandlot import Client, Sandbox
box = Sandbox.create(client=Client.default())
while sys.stdin.readline():
    box.run("dd if=/dev/urandom of=/dev/shm/a bs=1M count={_CHANGED_MIB} conv=notrunc", check=True)
    began = time.perf_counter()
    box.suspend()
    print(time.perf_counter() - began, flush=True)
    if sys.stdin.readline():
        began = time.perf_counter()
        box.wake()
        print(time.perf_counter() - began, flush=True)
"""


def measure(samples: Samples, current: Stack, released: Stack, rounds: int) -> None:
    stacks = {"this commit": current, "the release": released}
    with ExitStack() as cleanup:
        programs = {
            name: cleanup.enter_context(timed_program(stack.python, _PROGRAM, stack.variables))
            for name, stack in stacks.items()
        }
        # Untimed: a sandbox's first suspend also stores its template.
        for into, count in (Samples(), 1), (samples, rounds):
            for name in alternating(stacks, count):
                into.add(f"{name}: suspend", *programs[name]())
                stacks[name].wait_for_pool()
                stacks[name].evict_tenants_layers()
                into.add(f"{name}: cold wake", *programs[name]())
    for step in ("suspend", "cold wake"):
        samples.compare(f"this commit: {step}", f"the release: {step}", at_most=1.15)
