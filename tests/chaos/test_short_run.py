"""A short run of `make chaos`."""

import subprocess
import sys

from tests.chaos import checker, faults


def test_every_kind_of_fault_once():
    kinds = len(faults.SHORT) + len(faults.LONG)
    argv = [sys.executable, "-m", "tests.chaos", "--seed=1", f"--faults={kinds}", "--workers=2"]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("\nok ") == len(checker.CHECKS)
