"""Workers that are lost, come back or are drained."""

import pytest

from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.placement import (
    Account,
    NoRoom,
    Place,
    Quota,
    Worker,
    over_quota,
    place,
    turn_of,
)
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.capacity import demand_of
from sandlot_shared.protocol.messages import Phase, Report
from tests.store.samples import STATUS
from tests.unit.domain.model import NO_ROOM, WORKER, Model

LOSE = Lose(WORKER, "oplost")


def heartbeat(model, order, phase=Phase.RUNNING):
    fields = {"epoch": order.epoch, "version": order.version, "instance": order.instance}
    return model.apply(commands.Recover(WORKER, Report(sandbox_id="sb1", phase=phase, **fields)))


def woken(**spec):
    model = Model(**spec).running().suspended()
    model.request("wake")
    model.running()
    return model


def test_a_backup_has_no_disk_that_a_failed_sandbox_left():
    model = woken(on_worker_lost="restore")
    model.report(phase=Phase.STOPPED, failure=Failure(Cause.GUEST_SHUTDOWN, "it halted"))
    assert model.state.left_disk_on == WORKER
    assert model.apply(LOSE) == []
    model.apply(Lose(WORKER, "oplost", is_from_backup=True))
    assert model.state.is_lost and not model.state.has_disk and not model.state.operations
    assert model.state.newest_snapshot_id == model.snapshots[-1].id
    assert model.apply(Lose(WORKER, "opagain", is_from_backup=True)) == []


def test_the_last_suspend_gets_a_name_and_the_capacity_is_freed():
    model = woken()
    layer, pause = model.sandbox.layer, model.request("pause")
    assert model.apply(Lose("another", "opother")) == []
    model.apply(LOSE)
    (snapshot,) = model.snapshots
    assert (snapshot.layer, model.sandbox.newest_snapshot_id) == (layer, snapshot.id)
    assert snapshot.id in model.sandbox.failure.message
    assert (model.outcome(pause), model.sandbox.reserved_on) == ("worker_lost", None)
    assert model.apply(LOSE) == []
    assert model.outcome(model.request("delete")) == "succeeded"


@pytest.mark.parametrize("state", ["running", "paused"])
def test_it_comes_back_as_it_was_unless_its_vm_is_gone(state):
    model = Model().running()
    if state == "paused":
        model.request("pause")
        model.report()
    order = model.order
    model.apply(LOSE)
    assert model.report(order) == [], "a report from before the loss proves nothing"
    assert heartbeat(model, order, Phase.STOPPED) == []
    assert heartbeat(model, order) == ["sandbox.recovered"]
    assert (model.sandbox.state, model.order.goal, model.sandbox.failure) == (state, state, None)
    assert model.order.rank > order.rank and model.sandbox.reserved_on == WORKER


def test_a_restore_says_how_old_its_snapshot_was_and_shuts_the_old_worker_out():
    model = woken(on_worker_lost="restore")
    old = model.order
    assert old.needs_lease
    model.after(100).apply(LOSE)
    assert model.after(120).apply(NO_ROOM) == [], "it outlasts the sandbox's own queue_timeout_s"
    other = Worker("w2", STATUS, True, 0, 0)
    assert place(demand_of(model.sandbox), [Worker(WORKER, STATUS, False, 0, 0), other]) == other
    model.apply(Place("oplost", "w2"))
    assert heartbeat(model, old) == []
    assert model.report(worker="w2", source="snapshot")[0] == "sandbox.restored"
    assert model.history[-2][0].age_s == 220


def test_a_worker_that_returns_before_the_restore_is_placed_cancels_it():
    model = woken(on_worker_lost="restore")
    order = model.order
    model.apply(LOSE)
    assert heartbeat(model, order) == ["sandbox.recovered", "operation.canceled"]
    assert model.order.instance == order.instance and model.order.start is None


def test_a_restore_never_undoes_a_rollback_that_was_asked_for_first():
    model = woken(on_worker_lost="restore")
    model.request("pause")
    model.request("rollback", origin=model.sandbox.layer)
    model.apply(LOSE)
    model.place().report()
    assert (model.sandbox.state, model.outcome("oplost")) == ("running", "canceled")


def test_a_restore_that_fails_is_tried_again_but_not_for_ever():
    model = woken(on_worker_lost="restore")
    model.apply(LOSE)
    failure = Failure(Cause.WORKER_ERROR, "no luck")
    answers = [model.place().report(phase=Phase.STOPPED, failure=failure) for _ in range(4)]
    assert answers == [["sandbox.unplaced"]] * 3 + [["operation.failed"]]


@pytest.mark.parametrize("kind", ["create", "wake"])
def test_a_start_is_placed_again(kind):
    model = Model() if kind == "create" else Model().running().suspended()
    operation_id = model.creation if kind == "create" else model.request("wake")
    old = model.place().order
    assert old.needs_lease == (kind == "wake")
    assert model.after(1000).apply(LOSE) == ["sandbox.unplaced"]
    assert model.apply(NO_ROOM) == [] and model.sandbox.reserved_on is None
    model.place()
    assert model.report(old) == []
    model.report()
    assert model.outcome(operation_id) == "succeeded" and not model.order.needs_lease


def test_a_drain_wakes_what_ran_elsewhere_and_past_any_quota():
    model = Model().running()
    model.apply(commands.Move(WORKER))
    model.report()
    model.transferred()
    rescue, create = demand_of(model.sandbox), demand_of(Model().sandbox)
    assert over_quota(rescue, Account(Quota(sandboxes=0))) is None
    assert turn_of(rescue, Account(slots_used=9)) < turn_of(create, Account())
    choice = place(rescue, [Worker(WORKER, STATUS, True, 0, 0, draining=True)])
    assert isinstance(choice, NoRoom) and "1 being drained" in choice.failure.message


def test_placement_goes_to_whoever_has_the_bytes():
    model = Model().running().suspended()
    model.request("wake")
    fleet = [
        Worker(name, STATUS, True, 0, used) for name, used in (("a", 0), (WORKER, 1), ("c", 2))
    ]
    demand = demand_of(model.sandbox)
    assert [place(demand, fleet, holders).id for holders in ((), {"c"})] == [WORKER, "c"]
