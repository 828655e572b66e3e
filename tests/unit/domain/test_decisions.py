import pytest

from sandlot_shared.domain.errors import FAULT, STATUS, Cause, Code, RequestError
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.operations import MAX_PENDING_OPERATIONS
from sandlot_shared.domain.placement import Place
from sandlot_shared.domain.sandbox.timers import DELETE_TIMEOUT_S
from sandlot_shared.protocol.messages import Phase
from tests.unit.domain.model import NO_ROOM, TIMEOUT_S, WORKER, Model


def test_a_create_waits_is_placed_and_runs():
    model = Model()
    assert (model.outcome(model.creation), model.order) == ("queued", None)
    assert model.apply(Place(model.creation, WORKER)) == [
        "sandbox.placed",
        "operation.started",
    ]
    assert model.order.start
    assert model.report(source="warm_pool") == ["sandbox.created", "operation.succeeded"]
    assert model.operations[model.creation].result == {"source": "warm_pool"}
    assert not model.order.start


def test_a_create_without_room_fails_only_at_its_deadline():
    model = Model(queue_timeout_s=10)
    assert model.after(9).apply(NO_ROOM) == []
    model.after(1).apply(NO_ROOM)
    assert (model.sandbox.state, model.outcome(model.creation)) == ("failed", "no_capacity")


def test_operations_run_one_at_a_time_in_order():
    model = Model().running()
    pause, wake = model.request("pause"), model.request("wake")
    assert (model.outcome(pause), model.outcome(wake)) == ("running", "queued")
    model.report()
    assert (model.sandbox.state, model.outcome(wake)) == ("paused", "running")
    model.report()
    assert (model.sandbox.state, model.outcome(wake)) == ("running", "succeeded")


def test_asking_for_the_present_state_succeeds_without_an_order():
    model = Model().running()
    order = model.order
    assert model.outcome(model.request("wake")) == "succeeded"
    assert model.order == order


def test_delete_cancels_what_runs_and_what_waits():
    model = Model().place()
    pause, delete = model.request("pause"), model.request("delete")
    assert [model.outcome(each) for each in (model.creation, pause)] == ["canceled"] * 2
    assert model.sandbox.reserved_on == WORKER
    model.report()
    assert (model.outcome(delete), model.sandbox.reserved_on) == ("succeeded", None)


def test_delete_succeeds_without_the_worker_and_its_order_stands():
    model = Model().running()
    delete = model.request("delete")
    model.after(DELETE_TIMEOUT_S).expire()
    assert (model.outcome(delete), model.order.goal) == ("succeeded", Phase.GONE)


def test_after_a_timeout_a_higher_order_names_the_recorded_state():
    model = Model().running()
    pause = model.request("pause")
    late = model.order
    assert model.after(TIMEOUT_S - 1).expire() == []
    model.after(1).expire()
    assert model.outcome(pause) == "timed_out"
    assert model.order.goal == Phase.RUNNING and model.order.rank > late.rank
    assert model.report(late) == []


@pytest.mark.parametrize("stranger", [{"epoch": 0}, {"worker": "w2"}])
def test_a_report_from_another_placement_changes_nothing(stranger):
    assert Model().running().report(phase=Phase.STOPPED, **stranger) == []


def test_an_ended_vm_fails_the_sandbox_and_its_operations():
    model = Model().running()
    before = model.order
    pause, wake = model.request("pause"), model.request("wake")
    model.report(before, phase=Phase.STOPPED, failure=Failure(Cause.GUEST_SHUTDOWN, "off"))
    assert (model.outcome(pause), model.outcome(wake)) == ("guest_shutdown", "wrong_state")
    assert (model.sandbox.state, model.sandbox.reserved_on) == ("failed", None)
    with pytest.raises(RequestError, match="DELETE /v1/sandboxes/sb1"):
        model.request("pause")


def test_a_wake_fails_if_the_guest_does_not_answer():
    model = Model().running()
    model.request("pause")
    model.report()
    wake = model.request("wake")
    model.report(failure=Failure(Cause.GUEST_UNRESPONSIVE, "silent"))
    assert (model.outcome(wake), model.order.goal) == ("guest_unresponsive", Phase.PAUSED)


def test_a_full_queue_refuses_all_but_delete():
    model = Model()
    for _ in range(MAX_PENDING_OPERATIONS - 1):
        model.request("pause")
    with pytest.raises(RequestError, match="limit"):
        model.request("pause")
    assert model.outcome(model.request("delete")) == "succeeded"


def test_every_cause_has_a_fault_and_every_code_a_status():
    assert (set(FAULT), set(STATUS)) == (set(Cause), set(Code))
