"""Each check of the chaos run can fail."""

from collections import Counter
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.events import CommandStarted, Recorded
from tests.chaos import checker
from tests.chaos.location_probe import Sighting
from tests.chaos.workload import DISK, MEMORY, Observations
from tests.unit.domain.model import WORKER, Model, TemplateModel

LATER = datetime(2031, 1, 1, tzinfo=UTC).timestamp()


def sound_evidence():
    """A build, and then a sandbox, take the one slot in turn."""
    template, versions, history = TemplateModel(), Counter(), []
    version = template.built()
    template.cancel(canceled := template.build())
    template.streams.delete_snapshot(version.id)
    model = Model(template.streams).running()
    for position, (stream_id, event, at) in enumerate(model.streams.log, 1):
        versions[stream_id] += 1
        history.append(Recorded(position, stream_id, versions[stream_id], "tn1", at, None, event))
    observed = Observations(
        operations={model.creation},
        canceled={canceled},
        writes=[("sb1", "a", LATER)],
        reads=[("sb1", {"a"}, LATER + 1, LATER + 2)],
        streams=[[each.id for each in history]],
    )
    workers, sightings = {"here": WORKER, "there": "w2"}, [Sighting(LATER, "sb1", "here")]
    return checker.Evidence(
        history, observed, sightings, workers, 1, {"t": [1]}, {"t": [1]}, [], {}
    )


def leave_a_command_open(evidence):
    at, event = evidence.history[-1].at, CommandStarted("cm1", "sleep")
    evidence.history.append(started := Recorded(99, "sb1", 0, "tn1", at, None, event))
    evidence.observed.streams[0].append(started.id)


def delay(evidence, event_type):
    evidence.history[:] = [
        replace(each, at=each.at.replace(minute=1)) if each.event.type == event_type else each
        for each in evidence.history
    ]


DAMAGE = {
    "every_acknowledged_cancel_held": lambda e: e.observed.canceled.update(e.observed.operations),
    "builds_versions_and_snapshots_agree": lambda e: delay(e, "snapshot.created"),
    "every_accepted_operation_ended": lambda e: e.observed.operations.add("opnever"),
    "every_command_started_and_then_ended": leave_a_command_open,
    "no_acknowledged_write_or_suspend_was_lost": lambda e: e.observed.reads[0][1].clear(),
    "only_lost_workers_ended_sandboxes": lambda e: e.observed.errors.append("it did not come back"),
    "no_sandbox_ran_in_two_places": lambda e: e.sightings.append(Sighting(LATER, "sb1", "there")),
    "capacity_was_never_exceeded": lambda e: setattr(e, "slots", 0),
    "subscribers_saw_every_event_in_order": lambda e: e.observed.streams[0].reverse(),
    "rebuilt_projections_equal_the_live_ones": lambda e: e.rebuilt_rows["t"].clear(),
    "nothing_leaked": lambda e: e.leftovers.append("a VM"),
}


@pytest.mark.parametrize("name", [each.__name__ for each in checker.CHECKS])
def test_each_check_finds_its_own_damage_alone(name):
    DAMAGE[name](evidence := sound_evidence())
    assert [key for key, found in checker.violations(evidence).items() if found] == [name]


@pytest.mark.parametrize("late", ["operation.succeeded", "snapshot.deleted"])
def test_a_version_must_also_commit_with_its_build_and_with_its_delete(late):
    delay(evidence := sound_evidence(), late)
    assert list(checker.builds_versions_and_snapshots_agree(evidence))


def test_a_builds_vm_takes_a_slot():
    evidence = sound_evidence()
    evidence.history[:] = [each for each in evidence.history if each.stream_id != "sb1"]
    evidence.slots = 0
    assert list(checker.capacity_was_never_exceeded(evidence))


def test_a_boot_from_the_disk_excuses_only_what_was_in_memory():
    evidence = sound_evidence()
    evidence.observed.writes += [("sb1", f"{folder}/b", LATER) for folder in (MEMORY, DISK)]
    evidence.observed.boots.append(("sb1", LATER + 0.5))
    found = checker.no_acknowledged_write_or_suspend_was_lost(evidence)
    assert list(found) == [f"sb1 has lost the write {DISK}/b"]
