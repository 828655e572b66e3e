"""The copy of a layer from another region, for a snapshot or a replica.

Its volumes' layers are copied one after another, and the VM's own layer last.
"""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.decider import Draft, LayerUse, R, Resource
from sandlot_shared.domain.events import CopyOptions, Layer, VolumeLayer
from sandlot_shared.domain.id_kinds import Kind, numbered_id
from sandlot_shared.domain.operations import Pending
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.transfers import Transfer, Transferred


class Copy(Struct, frozen=True):
    """A copy that has ended. A later one of the same sandbox sends only what this one lacks."""

    source: Layer
    layer: Layer
    size: Size


def transfer_for(state: Resource, previous: Copy | None = None) -> Transfer | None:
    """A copy starts families of its own, so it shares no chunks with the original."""
    if not (state.active and isinstance(options := state.active.options, CopyOptions)):
        return None
    active, foreign = state.active, options.foreign
    whole = Transfer(
        direction="store",
        sandbox_id=state.id,
        operation_id=active.id,
        tenant_id=state.tenant_id,
        family=state.id,
        layer_id=active.layer_id,
        parent_id=previous.layer.id if previous else None,
        foreign=replace(foreign, layer=replace(foreign.layer, volumes=())),
        traceparent=active.traceparent,
    )
    for slot, mount in enumerate(foreign.layer.volumes):
        if mount.layer and not _copy_of_volume(active, slot, mount.layer, previous):
            parent = _volume_at(previous.layer, slot) if previous else None
            source = replace(foreign.layer, id=mount.layer.id, family=mount.layer.family)
            return replace(
                whole,
                family=f"{state.id}-{slot}",
                layer_id=_volume_layer_id(active, slot),
                parent_id=parent.id if parent else None,
                foreign=replace(foreign, layer=replace(source, volumes=(), public_layers=())),
            )
    return whole


def observe(
    draft: Draft[R], report: Transferred, worker_id: str, previous: Copy | None = None
) -> Layer | None:
    """Records a snapshotter's report. Returns the new layer once all of it is copied."""
    asked = transfer_for(draft.state, previous)
    if not (asked and report.answers(asked)):
        return None
    active = draft.first
    if report.failure:
        draft.fail(report.failure)
        return None
    if report.layer_id != active.layer_id:
        volume = VolumeLayer(
            id=report.layer_id,
            family=asked.family,
            stored_bytes=report.stored_bytes,
            whole_bytes=report.whole_bytes,
        )
        draft.emit(events.VolumeCopied(volume, operation_id=active.id))
        return None
    assert isinstance(active.options, CopyOptions)
    source = active.options.foreign.layer
    mounts = tuple(
        replace(each, layer=each.layer and _copy_of_volume(active, slot, each.layer, previous))
        for slot, each in enumerate(source.volumes)
    )
    layer = report.layer(asked.family, active.id, worker_id, source.capture, draft.now)
    return replace(layer, volumes=mounts)


def with_volume(state: R, event: events.VolumeCopied, at: datetime) -> R:
    stored = (*state.operations[0].stored_volumes, event.layer)
    return state.with_first(started_at=at, stored_volumes=stored)


def layer_uses(
    state: Resource, kept: Layer | None, previous: Copy | None = None
) -> dict[str, LayerUse]:
    """The layers of `kept`, and those that the running copy has made or is making."""
    uses = [LayerUse.of(kept), *LayerUse.of_mounts(kept.volumes)] if kept else []
    if (transfer := transfer_for(state, previous)) and transfer.foreign:
        beneath = transfer.foreign.layer.public_layers
        uses.append(LayerUse(transfer.layer_id, transfer.family, beneath, stored=False))
        uses += (LayerUse(each.id, each.family) for each in state.operations[0].stored_volumes)
    return {each.id: each for each in uses}


def _copy_of_volume(
    active: Pending, slot: int, source: VolumeLayer, previous: Copy | None
) -> VolumeLayer | None:
    if previous and _volume_at(previous.source, slot) == source:
        return _volume_at(previous.layer, slot)
    layer_id = _volume_layer_id(active, slot)
    return next((each for each in active.stored_volumes if each.id == layer_id), None)


def _volume_at(layer: Layer, slot: int) -> VolumeLayer | None:
    return layer.volumes[slot].layer if slot < len(layer.volumes) else None


def _volume_layer_id(active: Pending, slot: int) -> str:
    return numbered_id(Kind.LAYER, active.id, slot)
