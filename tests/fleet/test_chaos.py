"""A short run of `make chaos`, and proof that its checker can fail."""

import subprocess
import sys
from datetime import UTC, datetime

import pytest

from chaos import checker, faults
from chaos.beacons import Beacon
from chaos.workload import Notes
from sandlot_shared.events import Recorded
from tests.lifecycle.model import WORKER, Model

LATER = datetime(2031, 1, 1, tzinfo=UTC).timestamp()


def test_every_kind_of_fault_once():
    kinds = len(faults.SHORT) + len(faults.LONG)
    argv = [sys.executable, "-m", "chaos", "--seed=1", f"--faults={kinds}", "--workers=2"]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("\nok ") == len(checker.CHECKS)


def sound_evidence():
    model = Model().running()
    history = [
        Recorded(number, "sb1", number, "tn1", at, None, event)
        for number, (event, at) in enumerate(model.history, 1)
    ]
    notes = Notes(
        operations={model.creation},
        writes=[("sb1", "a", LATER)],
        reads=[("sb1", {"a"}, LATER + 1, LATER + 2)],
        streams=[[each.id for each in history]],
    )
    workers, beacons = {"here": WORKER, "there": "w2"}, [Beacon(LATER, "sb1", "here")]
    return checker.Evidence(history, notes, beacons, workers, 1, {"t": [1]}, {"t": [1]}, [])


DAMAGE = {
    "every_accepted_operation_ended": lambda e: e.notes.operations.add("opnever"),
    "no_acknowledged_write_or_suspend_was_lost": lambda e: e.notes.reads[0][1].clear(),
    "only_lost_workers_ended_sandboxes": lambda e: e.notes.complaints.append(
        "it did not come back"
    ),
    "no_sandbox_ran_in_two_places": lambda e: e.beacons.append(Beacon(LATER, "sb1", "there")),
    "capacity_was_never_exceeded": lambda e: setattr(e, "slots", 0),
    "subscribers_saw_every_event_in_order": lambda e: e.notes.streams[0].reverse(),
    "rebuilt_projections_equal_the_live_ones": lambda e: e.rebuilt_rows["t"].clear(),
    "nothing_leaked": lambda e: e.leftovers.append("a VM"),
}


@pytest.mark.parametrize("name", [each.__name__ for each in checker.CHECKS])
def test_each_check_finds_its_own_damage_alone(name):
    DAMAGE[name](evidence := sound_evidence())
    assert [key for key, found in checker.violations(evidence).items() if found] == [name]
