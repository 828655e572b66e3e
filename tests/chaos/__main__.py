"""`make chaos`. Exits with 1 if the checker finds anything."""

import asyncio
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random
from typing import Literal

import cyclopts
import structlog

from tests.chaos import checker
from tests.chaos import faults as fault_kinds
from tests.chaos.fleet import running_fleet
from tests.chaos.run import run

_SHOWN = 5


def main(
    seed: int = 1,
    faults: int = 200,
    workers: int = 3,
    only: list[str] | None = None,
    without: Literal["lease", "reservations"] | None = None,
) -> None:
    """Run a workload of real VMs under faults, and check that nothing was lost.

    Parameters
    ----------
    seed
        Decides the faults and each client's steps, but not how they interleave.
    workers
        How many there are at once. Each has two slots, and clients ask for all but one of them.
    only
        Inject only this kind of fault. May be repeated.
    without
        Switch this safeguard off, to see the checker fail.
    """
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    known = (*fault_kinds.SHORT, *fault_kinds.LONG)
    if unknown := set(only or ()) - set(known):
        sys.exit(f"there is no fault {min(unknown)}; there is {', '.join(known)}")
    if workers < 2:
        sys.exit("--workers must be 2 or more, so that a sandbox has somewhere to move")
    kinds = fault_kinds.schedule(Random(seed), faults, only or known)
    environ = {"SANDLOT_CHECKPOINT_EVERY_S": "20"}
    if without:
        paths = (str(Path(__file__).with_name("sabotage")), os.environ.get("PYTHONPATH"))
        environ |= {"SANDLOT_CHAOS_WITHOUT": without, "PYTHONPATH": ":".join(filter(None, paths))}
    folder = Path(tempfile.mkdtemp(prefix="sandlot-chaos-", dir="/var/tmp"))
    print(f"If the run fails, its logs stay in {folder}", flush=True)
    with running_fleet(folder, workers, slots=2, environ=environ) as fleet:
        evidence, injected = asyncio.run(run(fleet, seed, kinds))
    (folder / "history").write_text("\n".join(map(repr, evidence.history)))
    if not _report(evidence, injected):
        sys.exit(1)
    shutil.rmtree(folder)


def _report(evidence: checker.Evidence, injected: Counter[str]) -> bool:
    observed = evidence.observed
    counts = {
        "Faults": injected,
        "Events": Counter(each.event.type for each in evidence.history),
        "Seen": {"writes": len(observed.writes), "reads": len(observed.reads)}
        | {"operations": len(observed.operations), "sightings": len(evidence.sightings)}
        | {"boots from disk": len(observed.boots), "cancels": len(observed.canceled)},
    }
    for title, counted in counts.items():
        print(f"\n{title}:", ", ".join(f"{n} {name}" for name, n in sorted(counted.items())))
    print()
    found = checker.violations(evidence)
    for name, violations in found.items():
        print(f"{'FAILED' if violations else 'ok':<8}{name.replace('_', ' ')}")
        for violation in violations[:_SHOWN]:
            print(f"          {violation}")
    if not (observed.writes and observed.reads and evidence.sightings):
        sys.exit("the workload got too little done to show anything")
    return not any(found.values())


cyclopts.run(main)
