"""Run a Python program in a new microVM. Needs a running stack: `sandlot up --detach`."""

import time

from sandlot import Sandbox

PROGRAM = """
import getpass, platform

primes = [n for n in range(2, 50) if all(n % d for d in range(2, n))]
print(f"Hello from Python {platform.python_version()}, run by {getpass.getuser()}")
print(f"on a kernel of its own, Linux {platform.release()}.")
print("The primes below 50 are", *primes)
"""

started = time.perf_counter()
with Sandbox.create() as box:
    create_ms = (time.perf_counter() - started) * 1000
    result = box.run(["python3", "-c", PROGRAM])
    print(result.stdout + result.stderr)
    print(f"Created {box.id} in {create_ms:.0f} ms (source: {box.source}).")
raise SystemExit(result.exit_code != 0)
