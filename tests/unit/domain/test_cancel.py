"""A caller can cancel an operation that is queued. test_builds.py cancels running builds."""

import pytest

from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.placement import Place
from sandlot_shared.domain.sandbox.capacity import demand_of, planned_children, reservation_of
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.protocol.wire import NO_NETWORK, NetworkPolicy
from tests.unit.domain.model import WORKER, CopyModel, Model, TemplateModel


def test_a_queued_operation_is_canceled_and_those_around_it_go_on():
    model = Model().running()
    pause, suspend, wake = (model.request(kind) for kind in ("pause", "suspend", "wake"))
    order = model.order
    assert model.cancel(suspend) == ["operation.canceled"]
    assert (model.operations[suspend].state, model.order) == ("canceled", order)
    model.report()
    model.report()
    assert (model.outcome(pause), model.outcome(wake)) == ("succeeded", "succeeded")


@pytest.mark.parametrize("kind", ["pause", "suspend", "snapshot", "delete"])
def test_a_running_operation_is_not_canceled(kind):
    model = Model().running()
    with pytest.raises(RequestError, match=f"the {kind} .* is running") as refusal:
        model.cancel(model.request(kind))
    assert refusal.value.code == Code.WRONG_STATE


def test_an_operation_that_has_ended_stays_as_it_is():
    model = Model().running()
    assert (model.cancel(model.creation), model.outcome(model.creation)) == ([], "succeeded")


@pytest.mark.parametrize("was_placed", [False, True])
def test_a_canceled_create_deletes_the_sandbox_and_cancels_what_is_behind_it(was_placed):
    template = TemplateModel()
    version = template.built()
    model = Model(template.streams, origin=version.layer)
    if was_placed:
        model.place().apply(Lose(WORKER, "opunused"))
    pause, build = model.request("pause"), template.build(sandbox_id=model.id)
    assert "sandbox.deleted" in model.cancel(model.creation)
    assert {model.outcome(each) for each in (model.creation, pause, build)} == {"canceled"}
    sandbox = model.sandbox
    assert (demand_of(sandbox), reservation_of(sandbox), sandbox.layer_uses) == (None, None, {})
    assert model.apply(Place(model.creation, WORKER)) == []


def test_a_canceled_wake_leaves_the_sandbox_suspended_and_lets_the_next_operation_run():
    model = Model().running().suspended()
    wake, snapshot = model.request("wake"), model.request("snapshot")
    model.cancel(wake)
    assert (model.sandbox.state, model.outcome(snapshot)) == ("suspended", "succeeded")
    assert model.apply(Place(wake, WORKER)) == []


def test_a_canceled_restore_leaves_the_sandbox_failed_with_its_snapshot():
    model = Model(on_worker_lost="restore").running()
    model.stored("snapshot")
    model.report(phase=Phase.STOPPED)
    model.cancel(model.sandbox.waiting.id)
    assert (model.sandbox.state, model.sandbox.operations) == ("failed", ())
    assert model.sandbox.newest_snapshot_id == model.snapshots[0].id


def test_a_canceled_operation_gives_up_what_it_had_claimed():
    model, layer = Model().running(), TemplateModel().built().layer
    model.request("pause")
    for each in (
        model.request("fork", children=("sb2",)),
        model.request("rollback", origin=layer),
        model.request("network", network=NetworkPolicy("public")),
    ):
        model.cancel(each)
    sandbox = model.sandbox
    assert (planned_children(sandbox), sandbox.layer_uses) == (set(), {})
    assert sandbox.coming_network == NO_NETWORK


def test_a_copy_is_canceled_only_until_it_has_started():
    queued, started = CopyModel(name="mine"), CopyModel().place()
    assert queued.cancel(queued.copy) == ["operation.canceled"]
    assert (queued.place().transfer, queued.state.name) == (None, None)
    with pytest.raises(RequestError, match="is running"):
        started.cancel(started.copy)
