"""The invariants of a chaos run. Each check yields its violations, and none does I/O."""

from collections import Counter, defaultdict

from sandlot_shared.domain import events
from sandlot_shared.domain.id_kinds import kind_of
from sandlot_shared.protocol.subscriptions import public_id
from sandlot_shared.store.connect import AGGREGATES
from tests.chaos import region_checks, volume_checks
from tests.chaos.clients.sandboxes import MEMORY


def every_accepted_operation_ended(evidence):
    ended = Counter(each.event.operation_id for each in evidence.of_kind(events.OperationEnded))
    requested = {each.event.operation_id for each in evidence.of_kind(events.OperationRequested)}
    for operation_id in evidence.observed.operations | requested:
        if ended[operation_id] != 1:
            yield f"{operation_id} ended {ended[operation_id]} times"


def every_acknowledged_cancel_held(evidence):
    canceled = {each.event.operation_id for each in evidence.of_kind(events.OperationCanceled)}
    for operation_id in evidence.observed.canceled - canceled:
        yield f"{operation_id} did not end as canceled"


def builds_versions_and_snapshots_agree(evidence):
    """A version, its snapshot and its build's success commit together, and so do the deletes."""

    # Only the first region builds. The other gets copies of its templates.
    history = next(iter(evidence.regions.values())).history

    def times(kind, id_of):
        return {(id_of(each.event), each.at) for each in history if isinstance(each.event, kind)}

    added = times(events.TemplateVersionAdded, lambda event: event.snapshot_id)
    removed = times(events.TemplateVersionRemoved, lambda event: event.snapshot_id)
    built = times(events.OperationSucceeded, lambda event: event.result.get("version"))
    # The version in a commit's result is a volume's, and a number.
    built = {each for each in built if isinstance(each[0], str)}
    created = times(events.SnapshotCreated, lambda e: e.snapshot.template_id and e.snapshot.id)
    deleted = times(events.SnapshotDeleted, lambda event: event.snapshot_id)
    version_ids = {version_id for version_id, _ in added}
    for what, differing in {
        "build": added ^ built,
        "snapshot": added ^ created,
        "snapshot's delete": removed ^ {each for each in deleted if each[0] in version_ids},
    }.items():
        for version_id in filter(None, (each for each, _ in differing)):
            yield f"the version {version_id} and its {what} were not recorded together"


def every_command_started_and_then_ended(evidence):
    """A takeover goes back to before a command, so its retry may run it once more."""
    steps, moved = defaultdict(list), evidence.times_of(events.SandboxArrived)
    taken_over = {sandbox_id for sandbox_id, *_ in region_checks.takeovers(evidence)}
    for each in evidence.of_kind(events.CommandStarted | events.CommandExited):
        steps[each.stream_id, each.event.command_id].append(each.event.type)
    for (sandbox_id, command_id), types in steps.items():
        # The start and the end of a moved sandbox's command may be in different histories.
        ordered = sorted(types, reverse=True) if sandbox_id in moved else types
        runs = 2 if sandbox_id in taken_over and len(types) > 2 else 1
        if ordered != ["command.started"] * runs + ["command.exited"] * runs:
            yield f"{command_id} in {sandbox_id} has {', '.join(types)}"


def no_acknowledged_write_or_suspend_was_lost(evidence):
    """A restore may lose only what was written after the last stored capture began.

    So may a takeover from a lost region, with the last capture that was copied.
    A boot from the disk loses what was in memory, and nothing that was on the disk.
    """
    observed, starts = evidence.observed, evidence.times_of(events.OperationStarted)
    started_at = {event.operation_id: at for each in starts.values() for at, event, _ in each}
    stores, gaps = evidence.times_of(events.SandboxStored), defaultdict(list)
    for sandbox_id, restores in evidence.times_of(events.SandboxRestored).items():
        for restored_at, *_ in restores:
            kept = [
                started_at[e.operation_id] for at, e, _ in stores[sandbox_id] if at < restored_at
            ]
            gaps[sandbox_id].append((max(kept, default=0), restored_at))
    for sandbox_id, taken_at, operation_id in region_checks.takeovers(evidence):
        gaps[sandbox_id].append((started_at[operation_id] if operation_id else 0, taken_at))

    def is_rolled_back(sandbox_id, written_at, until):
        return any(kept_at < written_at < at <= until for kept_at, at in gaps[sandbox_id])

    def is_booted(sandbox_ids, written_at, until):
        return any(each in sandbox_ids and written_at < at <= until for each, at in observed.boots)

    writes = defaultdict(list)
    for sandbox_id, name, written_at in observed.writes:
        writes[sandbox_id].append((name, written_at))
    for sandbox_id, names, began_at, ended_at in observed.reads:
        writer, before = observed.parents.get(sandbox_id, (sandbox_id, began_at))
        for name, written_at in writes[writer]:
            is_due = written_at < before and name not in names
            if name.startswith(MEMORY) and is_booted((writer, sandbox_id), written_at, ended_at):
                continue
            if is_due and not is_rolled_back(writer, written_at, ended_at):
                yield f"{sandbox_id} has lost the write {name}"


def only_lost_workers_ended_sandboxes(evidence):
    created = evidence.times_of(events.SandboxCreated)
    for each in evidence.of_kind(events.SandboxFailed):
        cause = each.event.failure.cause
        is_rebooted = cause == "vm_lost" and each.stream_id in evidence.rebooted
        if each.stream_id in created and cause != "worker_lost" and not is_rebooted:
            yield f"{each.stream_id} failed: {each.event.failure}"
    yield from evidence.observed.errors


def no_sandbox_ran_in_two_places(evidence):
    placements = evidence.times_of(events.SandboxPlaced)
    for sighting in evidence.sightings:
        region, seen_on = evidence.hosts[sighting.address]
        before = [
            event.worker_id
            for at, event, where in placements[sighting.sandbox_id]
            if at <= sighting.at and where == region
        ]
        if before[-1:] != [seen_on]:
            yield f"{sighting.sandbox_id} ran on {seen_on} while it was placed on {before[-1:]}"


def capacity_was_never_exceeded(evidence):
    """Sandboxes and builds take slots alike."""
    for region in evidence.regions.values():
        yield from _overbooked(region.history, evidence.slots)


def _overbooked(history, slots):
    aggregates, states, placed_on = {each.kind: each for each in AGGREGATES}, {}, {}
    for each in (each for each in history if isinstance(each.event, events.Event)):
        aggregate, before = aggregates[kind_of(each.stream_id)], states.get(each.stream_id)
        states[each.stream_id] = after = aggregate.evolve(before, each.event, each.at)
        reservation = aggregate.reservation(after)
        placed_on[each.stream_id] = worker_id = reservation and reservation.worker_id
        if worker_id and (used := Counter(placed_on.values())[worker_id]) > slots:
            yield f"{worker_id} held {used} VMs"


def subscribers_saw_every_event_in_order(evidence):
    for name, seen in evidence.observed.streams:
        if seen != (expected := [public_id(each, name) for each in evidence.regions[name].history]):
            yield f"a subscriber in {name} saw {len(seen)} events, not the {len(expected)} in order"
    for region in evidence.regions.values():
        versions = Counter()
        for each in (each for each in region.history if each.version):
            step, versions[each.stream_id] = each.version - versions[each.stream_id], each.version
            # The versions that an arrival skips are in the other region.
            if step != 1 and not (step > 1 and isinstance(each.event, events.SandboxArrived)):
                yield f"{each.id} is out of its stream's order"


def rebuilt_projections_equal_the_live_ones(evidence):
    for name, region in evidence.regions.items():
        for table, rows in region.live_rows.items():
            if rows != region.rebuilt_rows[table]:
                yield f"the table {table} differs in {name}"


def nothing_leaked(evidence):
    yield from evidence.leftovers


CHECKS = (
    every_accepted_operation_ended,
    every_acknowledged_cancel_held,
    builds_versions_and_snapshots_agree,
    every_command_started_and_then_ended,
    no_acknowledged_write_or_suspend_was_lost,
    only_lost_workers_ended_sandboxes,
    no_sandbox_ran_in_two_places,
    capacity_was_never_exceeded,
    subscribers_saw_every_event_in_order,
    rebuilt_projections_equal_the_live_ones,
    nothing_leaked,
    region_checks.no_sandbox_was_served_by_two_regions,
    region_checks.a_moved_sandboxs_history_read_as_one,
    region_checks.a_revoked_key_stayed_revoked,
    volume_checks.no_committed_write_was_lost,
    volume_checks.no_volume_had_two_writers,
)


def violations(evidence):
    return {check.__name__: sorted(set(check(evidence))) for check in CHECKS}
