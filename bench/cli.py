"""How long the `sandlot` command takes."""

import subprocess
import sys
from pathlib import Path

from bench.samples import Samples
from bench.stack import Stack

_LS, _PYTHON = "sandlot ls", "python -c 'import httpx'"


def measure_up(samples: Samples, folder: Path, rounds: int) -> None:
    """The guest image is cached. A new data folder still needs a database and a base snapshot."""
    names = "sandlot up, new data folder", "sandlot up, again"
    stack = Stack(folder, {})
    for _ in range(rounds):
        for name, flags in zip(names, ((), ("--purge",)), strict=True):
            try:
                with samples.timing(name) as lap:
                    stack.up()
                    lap()
            finally:
                stack.cli("down", *flags)
    for name in names:
        samples.judge(f"{name}: seconds", samples.percentile(name) / 1000, at_most=10)


def measure_ls(samples: Samples, stack: Stack, rounds: int) -> None:
    stack.wait_for_pool()
    environ = stack.environ | stack.variables
    commands = {
        _LS: [Path(sys.executable).with_name("sandlot"), "ls"],
        _PYTHON: [sys.executable, "-c", "import httpx"],
    }
    for _ in range(rounds):
        for name, argv in commands.items():
            with samples.timing(name) as lap:
                subprocess.run(argv, env=environ, check=True, capture_output=True)
                lap()
    samples.compare(_LS, _PYTHON, at_most=3)
