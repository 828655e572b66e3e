"""Reads what the run left behind, and says what must not have happened. Nothing here does I/O."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from chaos.workload import Notes
from sandlot_shared import events
from sandlot_shared.lifecycle.evolution import evolve


@dataclass
class Evidence:
    history: list
    """Every `Recorded`, by position."""
    notes: Notes
    beacons: list
    workers: dict
    """Each one's id, by its address."""
    slots: int
    live_rows: dict
    rebuilt_rows: dict
    leftovers: list

    def of_kind(self, kind):
        return [each for each in self.history if isinstance(each.event, kind)]

    def times_of(self, kind):
        found = defaultdict(list)
        for each in self.of_kind(kind):
            found[each.stream_id].append((each.at.timestamp(), each.event))
        return found


def every_accepted_operation_ended(evidence):
    ended = Counter(each.event.operation_id for each in evidence.of_kind(events.OperationEnded))
    requested = {each.event.operation_id for each in evidence.of_kind(events.OperationRequested)}
    for operation_id in evidence.notes.operations | requested:
        if ended[operation_id] != 1:
            yield f"{operation_id} ended {ended[operation_id]} times"


def no_acknowledged_write_or_suspend_was_lost(evidence):
    """A restore may take back what came after the last stored capture was begun, and no more."""
    notes, restores = evidence.notes, evidence.times_of(events.SandboxRestored)
    stores, starts = (
        evidence.times_of(events.SandboxStored),
        evidence.of_kind(events.OperationStarted),
    )
    started_at = {each.event.operation_id: each.at.timestamp() for each in starts}

    def is_taken_back(sandbox_id, written_at, until):
        for restored_at, _ in restores[sandbox_id]:
            kept = [started_at[e.operation_id] for at, e in stores[sandbox_id] if at < restored_at]
            if max(kept, default=0) < written_at < restored_at <= until:
                return True
        return False

    writes = defaultdict(list)
    for sandbox_id, name, written_at in notes.writes:
        writes[sandbox_id].append((name, written_at))
    for sandbox_id, names, began_at, ended_at in notes.reads:
        writer, before = notes.parents.get(sandbox_id, (sandbox_id, began_at))
        for name, written_at in writes[writer]:
            is_due = written_at < before and name not in names
            if is_due and not is_taken_back(writer, written_at, ended_at):
                yield f"{sandbox_id} has lost the write {name}"


def only_lost_workers_ended_sandboxes(evidence):
    created = evidence.times_of(events.SandboxCreated)
    for each in evidence.of_kind(events.SandboxFailed):
        if each.stream_id in created and each.event.failure.cause != "worker_lost":
            yield f"{each.stream_id} failed: {each.event.failure}"
    yield from evidence.notes.complaints


def no_sandbox_ran_in_two_places(evidence):
    placements = evidence.times_of(events.SandboxPlaced)
    for beacon in evidence.beacons:
        before = [event.worker_id for at, event in placements[beacon.sandbox_id] if at <= beacon.at]
        if before[-1:] != [seen_on := evidence.workers[beacon.address]]:
            yield f"{beacon.sandbox_id} ran on {seen_on} while it was placed on {before[-1:]}"


def capacity_was_never_exceeded(evidence):
    sandboxes, used = {}, Counter()
    for each in evidence.history:
        if each.version:
            before = sandboxes.get(each.stream_id)
            after = sandboxes[each.stream_id] = evolve(before, each.event, each.at)
            used[before and before.reserved_on] -= 1
            used[after.reserved_on] += 1
            if after.reserved_on and used[after.reserved_on] > evidence.slots:
                yield f"{after.reserved_on} held {used[after.reserved_on]} sandboxes"


def subscribers_saw_every_event_in_order(evidence):
    expected = [each.id for each in evidence.history]
    for number, seen in enumerate(evidence.notes.streams):
        if seen != expected:
            yield f"subscriber {number} saw {len(seen)} events, not the {len(expected)} in order"
    versions = Counter()
    for each in (each for each in evidence.history if each.version):
        versions[each.stream_id] += 1
        if each.version != versions[each.stream_id]:
            yield f"{each.id} is out of its stream's order"


def rebuilt_projections_equal_the_live_ones(evidence):
    for table, rows in evidence.live_rows.items():
        if rows != evidence.rebuilt_rows[table]:
            yield f"the table {table} differs"


def nothing_leaked(evidence):
    yield from evidence.leftovers


CHECKS = (
    every_accepted_operation_ended,
    no_acknowledged_write_or_suspend_was_lost,
    only_lost_workers_ended_sandboxes,
    no_sandbox_ran_in_two_places,
    capacity_was_never_exceeded,
    subscribers_saw_every_event_in_order,
    rebuilt_projections_equal_the_live_ones,
    nothing_leaked,
)


def violations(evidence):
    return {check.__name__: sorted(set(check(evidence))) for check in CHECKS}
