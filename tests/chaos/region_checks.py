"""The invariants that span regions."""

from collections import defaultdict

from sandlot_shared.domain import events
from sandlot_shared.domain.id_kinds import Kind, sibling_id


def takeovers(evidence):
    """Each sandbox that was taken from a lost region, and when.

    With them comes the operation that captured the last state of which it had shown a copy.
    """
    copies = evidence.times_of(events.SandboxReplicated)
    for sandbox_id, arrivals in evidence.times_of(events.SandboxArrived).items():
        for taken_at in (at for at, event, _ in arrivals if event.loss):
            layers = [event.layer_id for at, event, _ in copies[sandbox_id] if at < taken_at]
            yield sandbox_id, taken_at, sibling_id(Kind.OPERATION, layers[-1]) if layers else None


def no_sandbox_was_served_by_two_regions(evidence):
    """A region owns a sandbox from its request or its arrival there, until it arrives elsewhere."""
    owners = evidence.times_of(events.SandboxRequested | events.SandboxArrived)
    for sandbox_id, address, began_at, ended_at in evidence.observed.served:
        before = [region for at, _, region in owners[sandbox_id] if at <= began_at]
        during = [region for at, _, region in owners[sandbox_id] if began_at < at <= ended_at]
        if (server := evidence.hosts[address][0]) not in before[-1:] + during:
            yield f"{server} ran a command in {sandbox_id}, which {before[-1]} owned"


def a_moved_sandboxs_history_read_as_one(evidence):
    """Its subscriber saw each event of its stream once and in order, up to its deletion.

    What a lost region recorded after the last copy is not part of that history.
    """
    taken_over = {sandbox_id for sandbox_id, *_ in takeovers(evidence)}
    streams = defaultdict(list)
    for each in sorted(evidence.of_kind(events.Event), key=lambda each: each.version):
        streams[each.stream_id].append(each)
    for sandbox_id, seen in evidence.observed.followed.items():
        stream = streams[sandbox_id]
        ends = [e.version for e in stream if isinstance(e.event, events.SandboxDeleted)]
        expected = [each.id for each in stream if ends and each.version <= ends[-1]]
        own = [each for each in seen if each in expected]
        is_whole = own[-1:] == expected[-1:] if sandbox_id in taken_over else own == expected
        if not (ends and is_whole and len(set(seen)) == len(seen)):
            yield f"the subscriber of {sandbox_id} saw {len(own)} of {len(expected)} events"


def a_revoked_key_stayed_revoked(evidence):
    """A region knows of a revocation once it has acknowledged it, or has stopped taking the key."""
    observed = evidence.observed
    known_at = {(key_id, region): at for key_id, (region, at) in observed.revocations.items()}
    has_worked = set()
    for key_id, region, is_accepted, began_at, ended_at in observed.key_uses:
        if is_accepted and began_at > known_at.get((key_id, region), began_at):
            yield f"{region} accepted {key_id} after it knew of its revocation"
        elif is_accepted:
            has_worked.add((key_id, region))
        elif (key_id, region) in has_worked:
            known_at.setdefault((key_id, region), ended_at)
    for each in evidence.working_keys:
        yield f"{each} still worked at the end"
