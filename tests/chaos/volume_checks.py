"""The invariants of volumes."""

from collections import defaultdict

from sandlot_shared.domain import events


def no_committed_write_was_lost(evidence):
    """A commit holds all that its writer wrote before it, unless that lost its VM in between."""
    observed, committed = evidence.observed, defaultdict(dict)
    losses = evidence.times_of(events.SandboxFailed)
    writes = defaultdict(list)
    for writer, path, written_at in observed.volume_writes:
        writes[writer].append((path, written_at))
    for volume, writer, began_at, ended_at in observed.commits:
        for path, written_at in writes[writer]:
            is_lost = any(written_at < at < ended_at for at, *_ in losses[writer])
            if written_at < began_at and not is_lost:
                committed[volume].setdefault(path, ended_at)
    for volume, paths, since in observed.volume_reads:
        for path, committed_at in committed[volume].items():
            if committed_at < since and path not in paths:
                yield f"the volume {volume} has lost {path}"


def no_volume_had_two_writers(evidence):
    """Only the holder of its lease commits, and each version follows the one before it."""
    kinds = events.VolumeLeased | events.VolumeCommitted | events.VolumeReleased
    for volume_id, changes in evidence.times_of(kinds).items():
        holder = number = None
        for _, event, _ in changes:
            if isinstance(event, events.VolumeLeased):
                if holder not in (None, event.writer_id):
                    yield f"{event.writer_id} got {volume_id} while {holder} held it"
                holder = event.writer_id
            elif event.writer_id != holder:
                yield f"{event.type} of {volume_id} names {event.writer_id}, and not its holder"
            elif isinstance(event, events.VolumeReleased):
                holder = None
            else:
                if number not in (None, event.number - 1):
                    yield f"version {event.number} of {volume_id} follows {number}"
                number = event.number
