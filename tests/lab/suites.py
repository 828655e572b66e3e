"""Runs pytest once for each VMM, on the machine that has KVM.

The outer guest runs this module. It imports only the standard library, since imports are slow
there.
"""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

# Time for fixtures to stop their stacks and VMs, after an interrupt.
CLEAN_UP_S = 120


@dataclass(frozen=True)
class Plan:
    programs: dict[str, str]
    """Each VMM to test, and its program."""
    pytest_arguments: list[str]
    timeout_s: int
    """For one VMM."""


@dataclass(frozen=True)
class Outcome:
    vmm: str
    version: str
    failure: str | None


def run_suites(plan: Plan) -> Iterator[Outcome]:
    for vmm, program in plan.programs.items():
        version = _version_of(program)
        print(f"\nlab: testing {vmm} {version} with KVM on Linux {os.uname().release}", flush=True)
        environ = os.environ | {"SANDLOT_VMM": vmm, "SANDLOT_ACCELERATOR": "kvm"}
        if firecracker := plan.programs.get("firecracker"):
            environ["SANDLOT_FIRECRACKER_DIR"] = str(Path(firecracker).parent)
        yield Outcome(vmm, version, _run_pytest(plan, environ))


def _run_pytest(plan: Plan, environ: dict[str, str]) -> str | None:
    options = ["-p", "no:cacheprovider", *plan.pytest_arguments]
    command = [sys.executable, "-u", "-m", "pytest", *options]
    # In its own session it gets one interrupt, from us. A second would cut its clean-up short.
    pytest = subprocess.Popen(command, env=environ, start_new_session=True)
    try:
        code = pytest.wait(plan.timeout_s)
    except subprocess.TimeoutExpired:
        return f"not finished after {plan.timeout_s} s"
    finally:
        pytest.send_signal(signal.SIGINT)
        try:
            pytest.wait(CLEAN_UP_S)
        except subprocess.TimeoutExpired:
            pytest.kill()
    return f"pytest exited with {code}" if code else None


def _version_of(program: str) -> str:
    found = re.search(r"\d+\.\d+\.\d+", subprocess.check_output([program, "--version"], text=True))
    return found[0] if found else "of unknown version"


def main(plan_file: str, outcomes_file: str) -> None:
    for outcome in run_suites(Plan(**json.loads(Path(plan_file).read_text()))):
        with open(outcomes_file, "a") as outcomes:
            print(json.dumps(asdict(outcome)), file=outcomes)


if __name__ == "__main__":
    main(*sys.argv[1:])
