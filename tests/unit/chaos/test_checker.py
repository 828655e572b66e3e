"""Each check of the chaos run can fail."""

from collections import Counter
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.events import CommandStarted, Recorded
from tests.chaos import checker, region_checks
from tests.chaos.clients.observations import Observations
from tests.chaos.clients.sandboxes import DISK, MEMORY
from tests.chaos.evidence import Evidence, RegionRecord
from tests.chaos.location_probe import Sighting
from tests.unit.domain.model import WORKER, Model, TemplateModel

LATER = datetime(2031, 1, 1, tzinfo=UTC).timestamp()


def sound_evidence():
    """A build, and then a sandbox, take the one slot in turn."""
    template, versions, history = TemplateModel(), Counter(), []
    version = template.built()
    template.cancel(canceled := template.build())
    template.streams.delete_snapshot(version.id)
    model = Model(template.streams).running()
    volume = events.Volume(id="vl1", tenant_id="tn1", name="data", size_mib=16)
    lease = events.VolumeCreated(volume), events.VolumeLeased("sb1")
    log = [*model.streams.log, *(("vl1", each, model.streams.log[-1][2]) for each in lease)]
    for position, (stream_id, event, at) in enumerate(log, 1):
        versions[stream_id] += 1
        history.append(Recorded(position, stream_id, versions[stream_id], "tn1", at, None, event))
    observed = Observations(
        operations={model.creation},
        canceled={canceled},
        writes=[("sb1", "a", LATER)],
        reads=[("sb1", {"a"}, LATER + 1, LATER + 2)],
        streams=[("eu", [each.id for each in history])],
        served=[("sb1", "here", LATER, LATER + 1)],
        revocations={"ky1": ("eu", LATER)},
        key_uses=[("ky1", "eu", False, LATER + 1, LATER + 2), ("ky1", "us", True, LATER, LATER)],
        volume_writes=[("sb1", "b", LATER)],
        commits=[("data", "sb1", LATER + 1, LATER + 2)],
        volume_reads=[("data", {"b"}, LATER + 3), ("data", set(), LATER + 1)],
    )
    true_times = {(each.stream_id, each.version): each.at.timestamp() for each in history}
    regions = {"eu": RegionRecord(history, true_times, {"t": [1]}, {"t": [1]})}
    hosts = {"here": ("eu", WORKER), "there": ("eu", "w2"), "abroad": ("us", "w3")}
    return Evidence(regions, observed, [Sighting(LATER, "sb1", "here")], hosts, 1, [], [], {})


def record(evidence, stream_id, version, event):
    region = evidence.regions["eu"]
    added = Recorded(99, stream_id, version, "tn1", region.history[-1].at, None, event)
    region.history.append(added)
    region.true_times[stream_id, version] = LATER
    evidence.observed.streams[0][1].append(added.id)


def delay(evidence, event_type):
    history = evidence.regions["eu"].history
    history[:] = [
        replace(each, at=each.at.replace(minute=1)) if each.event.type == event_type else each
        for each in history
    ]


DAMAGE = {
    "every_acknowledged_cancel_held": lambda e: e.observed.canceled.update(e.observed.operations),
    "builds_versions_and_snapshots_agree": lambda e: delay(e, "snapshot.created"),
    "every_accepted_operation_ended": lambda e: e.observed.operations.add("opnever"),
    "every_command_started_and_then_ended": lambda e: record(
        e, "sb1", 0, CommandStarted("cm1", "sleep")
    ),
    "no_acknowledged_write_or_suspend_was_lost": lambda e: e.observed.reads[0][1].clear(),
    "only_lost_workers_ended_sandboxes": lambda e: e.observed.errors.append("it did not come back"),
    "no_sandbox_ran_in_two_places": lambda e: e.sightings.append(Sighting(LATER, "sb1", "there")),
    "capacity_was_never_exceeded": lambda e: setattr(e, "slots", 0),
    "subscribers_saw_every_event_in_order": lambda e: e.observed.streams[0][1].reverse(),
    "rebuilt_projections_equal_the_live_ones": lambda e: e.regions["eu"].rebuilt_rows["t"].clear(),
    "nothing_leaked": lambda e: e.leftovers.append("a VM"),
    "no_sandbox_was_served_by_two_regions": lambda e: e.observed.served.append(
        ("sb1", "abroad", LATER, LATER)
    ),
    "a_moved_sandboxs_history_read_as_one": lambda e: e.observed.followed.update(sb1=["sb1-1"]),
    "a_revoked_key_stayed_revoked": lambda e: e.observed.key_uses.append(
        ("ky1", "eu", True, LATER + 3, LATER + 4)
    ),
    "no_committed_write_was_lost": lambda e: e.observed.volume_reads[0][1].clear(),
    "no_volume_had_two_writers": lambda e: record(e, "vl1", 3, events.VolumeLeased("sb2")),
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
    history = evidence.regions["eu"].history
    history[:] = [each for each in history if each.stream_id != "sb1"]
    evidence.slots = 0
    assert list(checker.capacity_was_never_exceeded(evidence))


def test_a_boot_from_the_disk_excuses_only_what_was_in_memory():
    evidence = sound_evidence()
    evidence.observed.writes += [("sb1", f"{folder}/b", LATER) for folder in (MEMORY, DISK)]
    evidence.observed.boots.append(("sb1", LATER + 0.5))
    found = checker.no_acknowledged_write_or_suspend_was_lost(evidence)
    assert list(found) == [f"sb1 has lost the write {DISK}/b"]


def test_a_region_may_not_take_a_key_again_that_it_has_stopped_taking():
    evidence = sound_evidence()
    evidence.observed.key_uses.append(("ky1", "us", False, LATER + 1, LATER + 2))
    assert not list(region_checks.a_revoked_key_stayed_revoked(evidence))
    evidence.observed.key_uses.append(("ky1", "us", True, LATER + 3, LATER + 4))
    assert list(region_checks.a_revoked_key_stayed_revoked(evidence))
