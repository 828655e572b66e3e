"""A sandbox's part in its replica, in a move, and in the loss of its region.

    operation.requested (move), a suspend, operation.started, sandbox.moved, operation.succeeded

`sandbox.moved` is the only commit. Before it the sandbox is this region's, which may give the move
up at any time without asking. `docs/region-protocol.md` has the whole protocol.
"""

from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.decider import Decision, FollowUp
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure, Layer, MoveOptions, Options
from sandlot_shared.domain.id_kinds import Kind, derived_id, sibling_id
from sandlot_shared.domain.operations import Pending
from sandlot_shared.domain.ownership import Claim, Offer, ReplicaStatus
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.draft import SandboxDraft
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.domain.volume.commands import Discard, Open, Writer
from sandlot_shared.protocol import wire


def wanted_in(sandbox: Sandbox) -> str | None:
    """The one region that is to keep a replica now. During a move, that is its destination."""
    if sandbox.state == "deleted":
        return None
    return sandbox.moving_to or sandbox.spec.replica_region


def offer_to(sandbox: Sandbox, region: str, keeper: str | None, restore: int) -> Offer | None:
    """None while another region, the `keeper`, may still have a replica.

    Two regions with a replica could each take the sandbox over.
    """
    stamp = events.Stamp(sandbox.ownership_epoch, restore, sandbox.version)
    offer, departure = Offer(sandbox.id, sandbox.tenant_id, stamp), sandbox.departure
    if departure and departure.region == region and departure.offered_version:
        return replace(offer, handover=departure)
    if wanted_in(sandbox) != region:
        return offer
    return replace(offer, original=original_of(sandbox)) if keeper == region else None


def original_of(sandbox: Sandbox) -> events.Original:
    move = sandbox.active if sandbox.moving_to else None
    return events.Original(
        region=sandbox.region,
        spec=replace(sandbox.spec, size=sandbox.layer_size or sandbox.spec.size),
        created_at=sandbox.created_at,
        placement_epoch=sandbox.epoch,
        timeout_used_s=sandbox.timeout_used_s,
        layer=_stored_state(sandbox),
        loss=sandbox.loss,
        is_moving=move is not None,
        wakes=move is not None and sandbox.wakes_after_move,
        is_rescue=move is not None and move.is_rescue,
    )


def _stored_state(sandbox: Sandbox) -> Layer | None:
    """The layer that it started from may be another sandbox's, and name that one's volumes."""
    if (layer := sandbox.layer) is None:
        return None
    mounts = list(sandbox.spec.volumes)
    for slot, (now, then) in enumerate(zip(mounts, layer.volumes, strict=False)):
        mounts[slot] = then if then.volume_id == now.volume_id else replace(now, layer=then.layer)
    has_memory = layer.capture.memory and layer.id != sandbox.booted_layer_id
    return replace(layer, capture=replace(layer.capture, memory=has_memory), volumes=tuple(mounts))


def next_operation(draft: SandboxDraft) -> Pending | None:
    """The operation to start, which may be one that a move or a replica calls for only now."""
    sandbox = draft.state
    if sandbox.active or sandbox.ending:
        return sandbox.waiting
    lacks_checkpoint = sandbox.spec.replica_region and not sandbox.checkpointed_at
    if sandbox.wakes_after_move and not (sandbox.waiting and sandbox.waiting.kind == "move"):
        draft.request_step("wake", Options(reason="move"))
    elif lacks_checkpoint and sandbox.state == "running" and not sandbox.operations:
        # So that there is something to copy.
        draft.request_step("snapshot", Options(reason="checkpoint"))
    return draft.state.waiting


def start(draft: SandboxDraft) -> None:
    """Only a suspended sandbox moves, so the move first puts a suspend ahead of itself."""
    sandbox, move = draft.state, draft.first
    assert isinstance(move.options, MoveOptions)
    if move.options.region == sandbox.region:
        draft.succeed(wire.MoveResult(region=sandbox.region))
    elif sandbox.state == "suspended":
        draft.emit(events.OperationStarted(operation_id=move.id))
    elif not move.requeues:
        draft.request_step("suspend", Options(reason="move"))
    else:
        failures = [e.failure for e in draft.decision if isinstance(e, events.OperationFailed)]
        draft.fail(
            failures[-1] if failures else Failure(Cause.CANCELED, "its suspend was canceled")
        )


def observe_replica(draft: SandboxDraft, command: commands.ObserveReplica) -> None:
    sandbox, region, holding = draft.state, command.region, command.holding
    stamp = holding.stamp
    if (
        wanted_in(sandbox) != region
        or not stamp
        or stamp.ownership_epoch != sandbox.ownership_epoch
    ):
        return
    is_present = stamp.version == sandbox.version
    if is_present and holding.is_current and sandbox.moving_to:
        _commit(draft, region)
    elif is_present and holding.failure:
        _fail(draft, region, holding.failure)
    elif holding.layer_id and not sandbox.moving_to:
        known = sandbox.replica or ReplicaStatus(region)
        if known.layer_id != holding.layer_id or (known.failure and holding.is_current):
            draft.emit(events.SandboxReplicated(region, holding.layer_id, holding.saved_at))


def miss_replica(draft: SandboxDraft, command: commands.MissReplica) -> None:
    """A move outlasts a region's silence until its deadline, but not a refusal."""
    sandbox, failure = draft.state, command.failure
    if wanted_in(sandbox) != command.region:
        return
    if sandbox.moving_to:
        is_news = failure.cause != Cause.REGION_UNREACHABLE
    else:
        is_news = not (sandbox.replica and sandbox.replica.failure == failure)
    if is_news:
        _fail(draft, command.region, failure)


def relinquish(draft: SandboxDraft, claim: Claim) -> None:
    sandbox = draft.state
    if sandbox.departure or not claim.outranks(sandbox.ownership_epoch, sandbox.region):
        return
    failure = Failure(Cause.REGION_LOST, f"the region {claim.region} has taken the sandbox over")
    for pending in sandbox.operations:
        draft.cancel(pending.id, failure)
    draft.keep_checkpoints(0, None)
    snapshot_id = None
    copied_id = sandbox.replica.layer_id if sandbox.replica else None
    if sandbox.spec.replica_region and sandbox.layer and sandbox.layer.id != copied_id:
        snapshot_id = sibling_id(Kind.SNAPSHOT, draft.new_operation_id())
        draft.create_snapshot(snapshot_id, "manual", sandbox.layer.stored_at or draft.now)
    draft.emit(events.SandboxRelinquished(claim.region, claim.ownership_epoch, snapshot_id))


def arrive(sandbox: Sandbox | None, command: commands.Arrive) -> Decision:
    """`sandbox` is what is left of an earlier stay. A name that is taken here is given up."""
    event = command.event
    if sandbox:
        if not sandbox.departure or sandbox.departure.ownership_epoch >= event.ownership_epoch:
            return []
        event = replace(
            event,
            version=max(event.version, sandbox.version + 1),
            placement_epoch=max(event.placement_epoch, sandbox.epoch + 1),
        )
    if command.taken.sandbox:
        event = replace(event, spec=replace(event.spec, name=None))
    decision = _with_volumes(event, command.taken)
    if command.wake_id:
        options = Options(reason="drain" if command.is_rescue else "caller")
        decision.append(
            events.OperationRequested("wake", None, options, operation_id=command.wake_id)
        )
    return decision


def _with_volumes(event: events.SandboxArrived, taken: commands.TakenNames) -> Decision:
    """Each writable volume is opened here under a new id. A reader needs only its layer."""
    mounts, openings = list(event.spec.volumes), Decision()
    writer, stay = Writer(event.sandbox_id, event.spec.name), str(event.version)
    for slot, mount in enumerate(mounts):
        if mount.read_only:
            continue
        volume_id = derived_id(Kind.VOLUME, event.region, event.sandbox_id, stay, str(slot))
        name = mount.name
        if name in taken.volumes:
            name = f"{name.partition('@')[0]}@{volume_id}"
        volume = events.Volume(
            id=volume_id,
            tenant_id=event.tenant_id,
            name=name,
            size_mib=mount.size_mib,
            version=mount.version,
            layer=mount.layer,
            source_id=mount.volume_id,
            deleted_with=event.sandbox_id if mount.is_copy else None,
        )
        openings.append(FollowUp(volume_id, Open(volume, writer)))
        mounts[slot] = replace(mount, volume_id=volume_id, name=name)
    spec, layer = (replace(each, volumes=tuple(mounts)) for each in (event.spec, event.layer))
    return [replace(event, spec=spec, layer=layer), *openings]


def _commit(draft: SandboxDraft, region: str) -> None:
    sandbox, move = draft.state, draft.first
    wake_id = derived_id(Kind.OPERATION, region, move.id) if sandbox.wakes_after_move else None
    why = Failure(Cause.CANCELED, f"the sandbox has moved to the region {region}; ask again")
    for behind in sandbox.operations[1:]:
        draft.cancel(behind.id, why)
    draft.keep_checkpoints(0, move.id)
    for mount in sandbox.spec.volumes:
        if not mount.read_only:  # It goes along, so that it never has a second writer.
            draft.send(mount.volume_id, Discard(sandbox.id, move.id))
    epoch = sandbox.ownership_epoch + 1
    draft.emit(events.SandboxMoved(region, epoch, sandbox.version, wake_id, operation_id=move.id))
    draft.succeed(wire.MoveResult(region=region, wake_id=wake_id))


def _fail(draft: SandboxDraft, region: str, failure: Failure) -> None:
    if draft.state.moving_to:
        draft.fail(failure)
    else:
        draft.emit(events.SandboxReplicationFailed(region, failure))
