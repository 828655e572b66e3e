"""A drain copies a sandbox to its next worker while it runs, and freezes it only for the rest."""

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.placement import Worker, place
from sandlot_shared.domain.sandbox import drain
from sandlot_shared.domain.sandbox.capacity import demand_of
from sandlot_shared.domain.sandbox.commands import Move
from sandlot_shared.protocol.messages import Phase
from tests.store.samples import STATUS
from tests.unit.domain.invariants import assert_replays
from tests.unit.domain.model import TIMEOUT_S, WORKER, Model
from tests.unit.domain.test_volumes import VolumeModel

NEXT = "w2"
STAGES = ["worker", "store", "fetch"]


def precopying(stage, **spec):
    model = Model(**spec).running()
    model.apply(Move(WORKER, NEXT))
    for step in (model.report, model.transferred)[: STAGES.index(stage)]:
        step()
    assert model.sandbox.precopying.stage == stage
    return model


def queued(model):
    return [each.kind for each in model.sandbox.operations]


def test_it_runs_until_the_destination_has_its_layer_and_then_only_the_rest_moves():
    model = precopying("worker")
    assert (model.order.goal, model.order.is_checkpoint) == (Phase.RUNNING, True)
    ahead = model.order.capture
    model.report()
    assert (model.sandbox.transfers_on, model.transfer.is_precopy) == (WORKER, True)
    model.transferred()
    assert (model.order.goal, model.order.capture) == (Phase.RUNNING, None)
    fetch = model.transfer
    assert (model.sandbox.transfers_on, fetch.direction, fetch.layer_id) == (NEXT, "fetch", ahead)
    assert model.transferred() == [], "only the destination can answer"

    model.transferred(worker=NEXT)
    assert queued(model) == ["suspend", "wake"] and model.order.goal == Phase.FROZEN
    assert drain.heading_for(model.sandbox) == NEXT
    model.report()
    assert (model.transfer.parent_id, model.transfer.is_precopy) == (ahead, False)
    model.transferred()
    rest = model.sandbox.layer.id
    assert model.streams.layers_in_use == {ahead, rest}

    fleet = [Worker(NEXT, STATUS, True, 1, 512), Worker("emptier", STATUS, True, 0, 0)]
    assert place(demand_of(model.sandbox), fleet, {WORKER}).id == NEXT
    model.place(NEXT).report(worker=NEXT, phase=Phase.STOPPED, lacks_layer=True)
    assert (model.transfer.layer_id, model.transfer.parent_id) == (rest, ahead)
    model.transferred(worker=NEXT)
    model.report(worker=NEXT, source="snapshot")
    assert (model.sandbox.state, model.sandbox.precopies) == ("running", 0)
    assert model.streams.layers_in_use == {rest} and not model.snapshots
    assert_replays(model.streams)


def test_its_volumes_are_copied_ahead_too():
    data = VolumeModel()
    model, transfers = data.sandbox(), []
    model.apply(Move(WORKER, NEXT))
    while model.sandbox.state == "running":
        if transfer := model.transfer:
            transfers.append((transfer.direction, transfer.family, transfer.is_precopy))
            model.transferred(worker=model.sandbox.transfers_on)
        else:
            model.report()
    stores = [("store", data.id), ("store", model.id)]
    ahead = [*stores, ("fetch", model.id), ("fetch", data.id)]
    assert transfers == [(*each, True) for each in ahead] + [(*each, False) for each in stores]
    (copied,), newest = model.sandbox.waiting.precopy.layer.volumes, data.volume.layer
    lacks = {"lacks_layer": True, "lacks_volume_layer": newest.id}
    model.place(NEXT).report(worker=NEXT, phase=Phase.STOPPED, **lacks)
    assert (model.transfer.layer_id, model.transfer.parent_id) == (newest.id, copied.layer.id)
    assert copied.layer.id in model.streams.layers_in_use - {newest.id}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("kind", ["pause", "suspend", "snapshot", "wake", "delete"])
def test_no_operation_waits_for_it(stage, kind):
    model = precopying(stage)
    precopy, order = model.sandbox.precopying, model.order
    operation_id = model.request(kind)
    assert model.outcome(precopy.id) == "canceled"
    assert model.outcome(operation_id) in ("running", "succeeded")
    assert model.order.rank > order.rank and model.order.capture != precopy.layer_id
    assert (precopy.layer_id in model.streams.layers_in_use) == (stage == "fetch")


@pytest.mark.parametrize("stage", STAGES)
def test_a_host_that_leaves_does_not_wait_for_it(stage):
    model = precopying(stage)
    assert model.apply(Move(WORKER, NEXT)) == []
    model.apply(Move(WORKER))
    assert queued(model) == ["suspend", "wake"] and model.order.goal == Phase.FROZEN


@pytest.mark.parametrize("stage", STAGES)
def test_after_two_that_fail_it_moves_without_one(stage):
    model = precopying(stage)
    for then in (["snapshot"], ["suspend", "wake"]):
        model.after(TIMEOUT_S).expire()
        assert (model.sandbox.state, queued(model)) == ("running", [])
        model.apply(Move(WORKER, NEXT))
        assert queued(model) == then


def test_a_paused_sandbox_is_only_suspended():
    model = Model().running()
    model.request("pause")
    model.report()
    model.apply(Move(WORKER, NEXT))
    assert queued(model) == ["suspend"]


def test_it_does_not_delay_the_suspend_of_a_sandbox_whose_host_is_short_of_memory():
    model = precopying("store")
    model.report(phase=Phase.PAUSED, held=Failure(Cause.HOST_OUT_OF_MEMORY, ""))
    model.tick()
    assert model.sandbox.active.options.reason == "pressure"


@pytest.mark.parametrize("stage", ["store", "fetch"])
def test_if_the_vm_is_lost_it_is_restored_from_the_precopy(stage):
    model = precopying(stage, on_worker_lost="restore")
    ahead = model.sandbox.precopying.layer_id
    if stage == "store":
        model.report(phase=Phase.STOPPED)
        model.transferred()
    else:
        model.apply(Lose(WORKER, "oplost"))
    assert queued(model) == ["rollback"] and model.sandbox.waiting.origin.id == ahead


def test_the_destination_is_one_that_could_wake_it():
    sandbox, source = Model().running().sandbox, Worker(WORKER, STATUS, True, 1, 0, draining=True)
    unfit = [
        source,
        Worker("full", STATUS, True, STATUS.slots, 0),
        Worker("silent", STATUS, False, 0, 0),
        Worker("different", replace(STATUS, compatibility="other"), True, 0, 0),
        Worker("cut off", replace(STATUS, store_error="no bucket"), True, 0, 0),
    ]
    assert drain.destination_for(sandbox, source, unfit) is None
    assert (
        drain.destination_for(sandbox, source, [*unfit, Worker(NEXT, STATUS, True, 1, 1)]) == NEXT
    )
