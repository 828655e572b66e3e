"""Which events a command leads to in a replica's stream.

A replica is dropped only on its owner's word, or by becoming the sandbox. The owner relies on that
between the answer that it is current and the commit of a move.
"""

from datetime import datetime
from typing import assert_never

from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain import copies, events
from sandlot_shared.domain.commands import Cancel, Expire, ObserveTransfer
from sandlot_shared.domain.decider import Decision, Draft, already_running
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure, Stamp
from sandlot_shared.domain.ownership import Offer
from sandlot_shared.domain.replica.state import Replica, evolve, holding_of
from sandlot_shared.domain.sandbox.commands import Arrive, TakenNames
from sandlot_shared.domain.snapshot.commands import StartCopy
from sandlot_shared.protocol import wire

# A lost region has used versions of which its replicas know nothing, but not this many.
VERSIONS_SKIPPED = 1_000_000


class Receive(Struct, frozen=True):
    """An offer to `region`, this one. A copy that it leads to gets `operation_id`."""

    offer: Offer
    region: str
    operation_id: str
    taken: TakenNames = TakenNames()


class TakeOver(Struct, frozen=True):
    """An operator has declared a region lost, so `region` makes sandboxes of its replicas."""

    lost_region: str
    region: str
    taken: TakenNames = TakenNames()


Command = Receive | TakeOver | StartCopy | ObserveTransfer | Expire | Cancel


def decide(replica: Replica | None, command: Command, now: datetime) -> Decision:
    """No events means nothing to do."""
    opening = Decision()
    if replica is None:
        if not isinstance(command, Receive):
            return []
        opening.append(first := _updated(command.offer))
        replica = evolve(None, first, now)
    draft = Draft(evolve, replica, now)
    match command:
        case Receive():
            _receive(draft, command)
        case TakeOver():
            if replica.original and replica.original.region == command.lost_region:
                _take_over(draft, command)
        case StartCopy():
            if waiting := replica.waiting:
                _start_copy(draft, waiting.id, command.worker_id)
        case ObserveTransfer():
            if command.worker_id == replica.worker_id:
                _observe(draft, command)
        case Expire():
            if replica.active and (failure := command.overdue(replica.active, now)):
                draft.fail(failure)
        case Cancel():
            if pending := replica.pending(command.operation_id):
                if pending.started_at:
                    raise already_running(pending)
                draft.cancel(pending.id)
        case _:
            assert_never(command)
    return opening + draft.decision


def _updated(offer: Offer) -> events.ReplicaUpdated:
    return events.ReplicaUpdated(
        sandbox_id=offer.sandbox_id,
        tenant_id=offer.tenant_id,
        stamp=offer.stamp,
        original=offer.original,
    )


def _receive(draft: Draft[Replica], command: Receive) -> None:
    offer, replica = command.offer, draft.state
    if offer.stamp > replica.stamp:
        if offer.handover and replica.original and replica.copy:
            _accept_handover(draft, command)
        elif offer.original:
            draft.emit(_updated(offer))
        else:
            _drop(draft, offer.stamp)
    replica, original = draft.state, draft.state.original
    is_needed = not (replica.is_current or replica.operations or holding_of(replica).failure)
    # The keys of the source come with the offer, so an older offer cannot start the copy.
    if original and original.layer and is_needed and offer.stamp == replica.stamp:
        options = events.CopyOptions(
            foreign=events.ForeignLayer(original.region, original.layer),
            size=original.spec.size,
            made_from=original.spec.template,
        )
        draft.emit(
            events.OperationRequested("copy", None, options, operation_id=command.operation_id)
        )


def _accept_handover(draft: Draft[Replica], command: Receive) -> None:
    """Only a restore of this region from a backup can have made the replica older than it was."""
    replica, stamp, handover = draft.state, command.offer.stamp, command.offer.handover
    assert handover and handover.offered_version
    arrival = _arrival(replica, command.region, handover.ownership_epoch, stamp.version + 1)
    if replica.is_current and replica.stamp == replace(stamp, version=handover.offered_version):
        assert replica.original
        _promote(
            draft, Arrive(arrival, command.taken, handover.wake_id, replica.original.is_rescue)
        )
    else:
        loss = _loss(replica, f"the region {command.region} was restored from a backup")
        _promote(draft, Arrive(replace(arrival, loss=loss), command.taken))


def _take_over(draft: Draft[Replica], command: TakeOver) -> None:
    replica, stamp = draft.state, draft.state.stamp
    if replica.copy is None:
        # If its region returns, the same offer must count as new.
        _drop(draft, replace(stamp, version=stamp.version - 1))
        return
    epoch, version = stamp.ownership_epoch + 1, stamp.version + VERSIONS_SKIPPED
    loss = _loss(replica, f"its region, {command.lost_region}, was declared lost")
    arrival = replace(_arrival(replica, command.region, epoch, version), loss=loss)
    _promote(draft, Arrive(arrival, command.taken))


def _arrival(replica: Replica, region: str, epoch: int, version: int) -> events.SandboxArrived:
    """The policy is the newest that is known. The size and the volumes are those of the copy."""
    original, copy = replica.original, replica.copy
    assert original and copy
    spec = replace(original.spec, size=copy.size, volumes=copy.layer.volumes)
    if spec.replica_region == region:
        spec = replace(spec, replica_region=original.region)
    return events.SandboxArrived(
        sandbox_id=replica.sandbox_id,
        tenant_id=replica.tenant_id,
        region=region,
        from_region=original.region,
        ownership_epoch=epoch,
        placement_epoch=original.placement_epoch + 1,
        version=version,
        spec=spec,
        created_at=original.created_at,
        timeout_used_s=original.timeout_used_s,
        layer=replace(copy.layer, stored_at=copy.source.stored_at),
        loss=original.loss,
    )


def _loss(replica: Replica, why: str) -> Failure:
    saved_at = replica.copy.source.stored_at if replica.copy else None
    moment = f" of {saved_at:%Y-%m-%d %H:%M:%S} UTC" if saved_at else ""
    return Failure(Cause.REGION_LOST, f"{why}, so this is its copy{moment}, without what followed")


def _promote(draft: Draft[Replica], arrive: Arrive) -> None:
    """The sandbox takes the layers in the commit in which the replica lets go of them."""
    draft.send(draft.state.sandbox_id, arrive)
    _drop(draft, Stamp(arrive.event.ownership_epoch, 0, 0))


def _drop(draft: Draft[Replica], stamp: Stamp) -> None:
    replica = draft.state
    for pending in replica.operations:
        draft.cancel(pending.id, Failure(Cause.CANCELED, "the copy is no longer needed"))
    draft.emit(_updated(Offer(replica.sandbox_id, replica.tenant_id, stamp)))


def _start_copy(draft: Draft[Replica], operation_id: str, worker_id: str | None) -> None:
    """It does not wait for a worker, since the owner asks again."""
    if worker_id:
        draft.emit(events.ReplicaCopying(worker_id, operation_id=operation_id))
        draft.emit(events.OperationStarted(operation_id=operation_id))
    else:
        draft.fail(Failure(Cause.NO_CAPACITY, "no worker is live, so no snapshotter could copy it"))


def _observe(draft: Draft[Replica], command: ObserveTransfer) -> None:
    if layer := copies.observe(draft, command.report, command.worker_id, draft.state.copy):
        draft.emit(events.ReplicaStored(layer, operation_id=draft.first.id))
        draft.succeed(wire.CaptureResult(frozen_ms=0, stored_bytes=layer.stored_bytes))
