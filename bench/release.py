"""A lone create from `base` beside the same on the released commit. Each uses its own SDK."""

from contextlib import ExitStack

from bench.samples import Samples, alternating
from bench.stack import Stack
from bench.timed_program import timed_program

_PROGRAM = """
import sys, time
from sandlot import Client, Sandbox
client = Client.default()
for _ in sys.stdin:
    began = time.perf_counter()
    with Sandbox.create(client=client) as box:
        created = time.perf_counter()
        box.run(["true"], check=True)
        ran = time.perf_counter()
        assert box.source == "warm_pool", box.source
    print(created - began, ran - began, flush=True)
"""
_UNTIMED_ROUNDS = 3


def measure(samples: Samples, current: Stack, released: Stack, rounds: int) -> None:
    stacks = {"this commit": current, "the release": released}
    with ExitStack() as cleanup:
        programs = {
            name: cleanup.enter_context(timed_program(stack.python, _PROGRAM, stack.variables))
            for name, stack in stacks.items()
        }
        for into, count in (Samples(), _UNTIMED_ROUNDS), (samples, rounds):
            for name in alternating(stacks, count):
                for stack in stacks.values():
                    stack.wait_for_pool()
                created_ms, ran_ms = programs[name]()
                into.add(f"{name}: create", created_ms)
                into.add(f"{name}: create + true", ran_ms)
    samples.compare("this commit: create", "the release: create", at_most=1.3)
    samples.compare("this commit: create + true", "the release: create + true")
