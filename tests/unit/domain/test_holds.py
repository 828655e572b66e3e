"""Sandboxes that their worker pauses because its host is short of disk or memory."""

import pytest

from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.sandbox.requests import wrong_state
from sandlot_shared.domain.sandbox.timers import due_at
from sandlot_shared.domain.sandbox.views import describe
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.protocol.wire import NetworkPolicy
from tests.unit.domain.model import Model

DISK = {"phase": Phase.PAUSED, "held": Failure(Cause.HOST_DISK_FULL, "12 MiB are left")}
MEMORY = {"phase": Phase.PAUSED, "held": Failure(Cause.HOST_OUT_OF_MEMORY, "9 MiB are left")}


def shown(model):
    info = describe(model.sandbox, "local", model.now)
    return info.state, info.cause, info.message


def test_a_hold_for_disk_says_why_until_a_wake_finds_room():
    model = Model().running()
    before = model.order
    assert model.report(**DISK) == ["sandbox.held"]
    assert shown(model) == ("paused", "host_disk_full", "12 MiB are left")
    assert "host_disk_full: 12 MiB are left" in wrong_state(model.sandbox).message
    assert (model.order.goal, due_at(model.sandbox)) == (Phase.PAUSED, None)
    assert model.report(**DISK) == []

    wake = model.request("wake")
    model.report(**DISK)
    assert (model.outcome(wake), model.order.goal) == ("host_disk_full", Phase.PAUSED)

    model.request("wake")
    model.report()
    assert model.report(before, **DISK) == [], "that report is from before the wake"
    assert shown(model) == ("running", None, None)


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_hold_for_memory_is_suspended_and_a_failed_suspend_is_tried_again(is_paused):
    model = Model().running()
    if is_paused:
        model.request("pause")
        model.report()
    assert model.report(**MEMORY) == ["sandbox.held", "operation.requested", "operation.started"]
    model.report()
    model.transferred(cause=Cause.STORE_UNREACHABLE)
    assert model.report(**MEMORY) == model.after(29).tick() == []
    assert model.after(1).tick() == ["operation.requested", "operation.started"]
    model.report()
    model.transferred()
    assert shown(model) == ("suspended", "host_out_of_memory", "9 MiB are left")
    model.request("wake")
    assert shown(model.running()) == ("running", None, None)


def test_a_hold_during_a_snapshot_asks_for_no_second_capture():
    model = Model().running()
    snapshot, order = model.request("snapshot"), model.order
    assert model.report(**MEMORY) == ["sandbox.captured", "sandbox.held"]
    assert model.order.rank == order.rank
    model.transferred()
    assert (model.outcome(snapshot), model.order.goal) == ("succeeded", Phase.PAUSED)
    model.tick()
    assert model.sandbox.active.kind == "suspend"


def test_a_new_network_policy_holds_in_a_vm_that_is_held():
    model = Model().running()
    change = model.request("network", network=NetworkPolicy("public"))
    model.report(**DISK)
    assert (model.outcome(change), model.sandbox.state) == ("succeeded", "paused")


def test_a_wake_that_is_held_at_once_stays_suspended():
    model = Model().running().suspended()
    wake = model.request("wake")
    model.place().report(**MEMORY)
    assert (model.outcome(wake), model.sandbox.state) == ("host_out_of_memory", "suspended")
