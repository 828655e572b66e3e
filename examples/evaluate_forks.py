"""Prepares one sandbox, and scores each candidate in a fork of its own."""

from concurrent.futures import ThreadPoolExecutor

from sandlot import Sandbox

GRADER = """\
from candidate import double
print(sum(double(n) == 2 * n for n in range(4)))
"""
CANDIDATES = {"adds": "n + n", "squares": "n * n", "crashes": "n / 0"}


def score(child: Sandbox, expression: str) -> int:
    with child:
        child.files.write("candidate.py", f"def double(n):\n    return {expression}\n")
        result = child.run("python3 grader.py", timeout_s=60)
        return int(result.stdout) if result.ok else 0


with Sandbox.create() as prepared, ThreadPoolExecutor() as threads:
    prepared.files.write("grader.py", GRADER)
    scores = threads.map(score, prepared.fork(len(CANDIDATES)), CANDIDATES.values())
    for name, points in zip(CANDIDATES, scores, strict=True):
        print(f"{name}: {points} of 4")
