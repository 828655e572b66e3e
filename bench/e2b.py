"""E2B's `Sandbox.create()` beside the native one, both from the warm pool."""

import json
import subprocess

from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox
from scripts.e2b_clients import python_of

_NATIVE = "native create, beside E2B's"
# One create for each line that it reads.
_PROGRAM = """
import sys, time, e2b
for _ in sys.stdin:
    began = time.perf_counter()
    box = e2b.Sandbox.create()
    taken_ms = (time.perf_counter() - began) * 1000
    box.kill()
    print(taken_ms, flush=True)
"""


def measure(samples: Samples, stack: Stack, rounds: int) -> None:
    variables = json.loads(stack.cli("env", "--json"))
    for client in ("baseline", "newest"):
        name, native = f"E2B create, {client} SDK", f"{_NATIVE} {client} SDK"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([python_of(client), "-c", _PROGRAM], env=variables, **pipes) as sdk:
            for _ in range(rounds):
                stack.wait_for_pool()
                print(file=sdk.stdin, flush=True)
                samples.add(name, float(sdk.stdout.readline()))
                stack.wait_for_pool()
                with samples.timing(native) as lap, Sandbox.create(client=stack.client):
                    lap()
        samples.compare(name, native, at_most=1.3)
