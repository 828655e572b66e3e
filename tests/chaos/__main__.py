"""`make chaos`. Exits with 1 if the checker finds anything."""

import asyncio
import os
import pickle
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import cyclopts
import structlog

from tests.chaos import checker, region_checks
from tests.chaos import faults as fault_kinds
from tests.chaos.evidence import Evidence
from tests.chaos.in_services.chaos_sabotage import SAFEGUARDS
from tests.chaos.regions import running_regions
from tests.chaos.run import run

_SHOWN = 5


def main(
    seed: int = 1,
    faults: int = 200,
    workers: int = 3,
    only: list[str] | None = None,
    without: str | None = None,
) -> None:
    """Run a workload of real VMs under faults, and check that nothing was lost.

    Parameters
    ----------
    seed
        Decides the faults and each client's steps, but not how they interleave.
    workers
        How many the first region has. The second has one less. Each has two slots.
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
    if without and without not in SAFEGUARDS:
        sys.exit(f"there is no safeguard {without}; there is {', '.join(SAFEGUARDS)}")
    kinds = fault_kinds.schedule(Random(seed), faults, only or known)
    paths = (str(Path(__file__).with_name("in_services")), os.environ.get("PYTHONPATH"))
    environ = {"SANDLOT_CHECKPOINT_EVERY_S": "20", "PYTHONPATH": ":".join(filter(None, paths))}
    if without:
        environ["SANDLOT_CHAOS_WITHOUT"] = without
    folder = Path(tempfile.mkdtemp(prefix="sandlot-chaos-", dir="/var/tmp"))
    print(f"If the run fails, its logs stay in {folder}", flush=True)
    with running_regions(folder, workers, slots=2, environ=environ) as fleets:
        evidence, injected = asyncio.run(run(fleets, seed, kinds))
    for name, region in evidence.regions.items():
        (folder / f"history-of-{name}").write_text("\n".join(map(repr, region.history)))
    (folder / "evidence.pickle").write_bytes(pickle.dumps(evidence))
    if not _report(evidence, injected):
        sys.exit(1)
    shutil.rmtree(folder)


def _report(evidence: Evidence, injected: Counter[str]) -> bool:
    observed = evidence.observed
    counts = {
        "Faults": injected,
        "Events": Counter(each.event.type for each in evidence.of_kind(object)),
        "Seen": {"writes": len(observed.writes), "reads": len(observed.reads)}
        | {"operations": len(observed.operations), "sightings": len(evidence.sightings)}
        | {"boots from disk": len(observed.boots), "cancels": len(observed.canceled)}
        | {"revocations": len(observed.revocations), "commits": len(observed.commits)}
        | {"commands that told their region": len(observed.served)}
        | {"takeovers": len(list(region_checks.takeovers(evidence)))},
    }
    for title, counted in counts.items():
        print(f"\n{title}:", ", ".join(f"{n} {name}" for name, n in sorted(counted.items())))
    print()
    found = checker.violations(evidence)
    for name, violations in found.items():
        print(f"{'FAILED' if violations else 'ok':<8}{name.replace('_', ' ')}")
        for violation in violations[:_SHOWN]:
            print(f"          {violation}")
    shown = observed.reads, observed.served, observed.revocations, observed.volume_reads
    if not (observed.writes and evidence.sightings and all(shown)):
        sys.exit("the workload got too little done to show anything")
    return not any(found.values())


cyclopts.run(main)
