from datetime import timedelta

import pytest

from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.events import Failure, Timers
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.timers import due_at
from sandlot_shared.protocol.messages import Phase
from tests.unit.domain.model import WORKER, Model


def test_a_sandbox_is_suspended_only_once_it_is_stored():
    model = Model().running()
    model.request("suspend")
    assert model.report() == ["sandbox.captured"]
    assert (model.sandbox.state, model.order.goal) == ("running", Phase.FROZEN)
    assert model.transferred() == ["sandbox.stored", "sandbox.suspended", "operation.succeeded"]
    assert (model.sandbox.reserved_on, model.order.goal) == (None, Phase.GONE)


def test_a_failed_store_thaws_the_vm_and_lets_go_of_the_layer():
    model = Model().running()
    suspend = model.request("suspend")
    model.report()
    late = model.transfer
    model.transferred(cause=Cause.STORE_FULL)
    assert (model.outcome(suspend), model.order.goal) == ("store_full", Phase.RUNNING)
    assert (model.transferred(late), model.sandbox.layer_uses) == ([], {})


def test_a_vm_that_dies_after_its_capture_is_still_suspended():
    model = Model().running()
    model.request("suspend")
    model.report()
    assert model.report(phase=Phase.STOPPED) == []
    model.transferred()
    assert model.sandbox.state == "suspended"


def test_a_wake_fetches_what_the_worker_lacks_and_a_failure_leaves_it_suspended():
    model = Model().running().suspended()
    layer, wake = model.sandbox.layer, model.request("wake")
    assert model.place().sandbox.reserved_on == WORKER
    model.report(phase=Phase.STOPPED, lacks_layer=True)
    model.transferred(cause=Cause.SNAPSHOT_DAMAGED)
    assert model.outcome(wake) == "snapshot_damaged"
    sandbox = model.sandbox
    assert (sandbox.state, sandbox.layer, sandbox.reserved_on) == ("suspended", layer, None)


def test_a_repeated_report_of_a_missing_layer_does_not_fail_the_woken_vm():
    model = Model().running().suspended()
    model.request("wake")
    first = model.place().order
    model.report(first, phase=Phase.STOPPED, lacks_layer=True)
    model.transferred()
    model.report(source="snapshot")
    assert model.report(first, phase=Phase.STOPPED, lacks_layer=True) == []
    assert model.sandbox.state == "running"


def test_the_end_of_a_replaced_vm_does_not_fail_its_replacement():
    model = Model().running()
    model.stored("snapshot")
    old = model.order
    model.request("rollback", origin=model.sandbox.layer)
    model.report(source="snapshot")
    assert model.order.start is None and model.order.instance != old.instance
    assert model.report(old, phase=Phase.STOPPED) == []


def test_a_failed_sandbox_wakes_only_from_its_disk():
    model = Model().running()
    instance = model.order.instance
    model.report(phase=Phase.STOPPED)
    with pytest.raises(RequestError, match='"memory": false'):
        model.request("wake")
    model.request("wake", memory=False)
    assert model.place().order.start.disk_of == instance
    model.report(source="boot")
    assert (model.sandbox.state, model.sandbox.failure) == ("running", None)


def test_checkpoints_roll_and_go_with_the_sandbox_but_snapshots_stay():
    model = Model(timers=Timers(checkpoint_every_s=10, checkpoints_kept=2)).running()
    model.stored("snapshot", name="mine")
    assert model.after(9).tick() == []
    for _ in range(4):
        model.after(10).tick()
        model.report()
        model.transferred()
    assert [each.kind for each in model.snapshots] == ["manual", *["checkpoint"] * 2]
    model.request("delete")
    model.report()
    (kept,) = model.snapshots
    assert (kept.name, model.streams.layers_in_use) == ("mine", {kept.layer.id})


def test_the_timeout_counts_only_time_awake_and_restarts_when_it_is_set():
    model = Model(timers=Timers(timeout_s=100)).running().after(30).suspended()
    assert due_at(model.after(1000).sandbox) is None
    model.request("wake")
    model.place().report()
    assert model.sandbox.timeout_at == model.now + timedelta(seconds=70)
    model.after(60).apply(commands.Update(None, Timers(timeout_s=100), ("timeout_s",)))
    assert model.after(99).tick() == []
    model.after(1).tick()
    assert model.sandbox.active.kind == "delete"


def test_a_timeout_that_suspends_retries_and_then_starts_anew():
    model = Model(timers=Timers(timeout_s=100, on_timeout="suspend")).running()
    model.after(100).tick()
    model.report()
    model.transferred(cause=Cause.STORE_UNREACHABLE)
    assert model.after(1).tick() == []
    model.after(30).tick()
    model.report()
    model.transferred()
    model.request("wake")
    model.place().report()
    assert model.sandbox.timeout_at == model.now + timedelta(seconds=100)


def test_an_idle_suspend_lets_the_worker_check_again():
    model = Model(timers=Timers(idle_timeout_s=5)).running()
    assert model.tick(idle_s=4.9) == []
    model.tick(idle_s=5)
    assert (model.order.goal, model.order.min_idle_s) == (Phase.FROZEN, 5)


def test_an_idle_delete_that_the_worker_refuses_leaves_the_sandbox_running():
    model = Model(timers=Timers(idle_timeout_s=5, on_idle="delete")).running()
    model.tick(idle_s=5)
    assert (model.order.goal, model.order.min_idle_s) == (Phase.GONE, 5)
    model.report(phase=Phase.RUNNING, failure=Failure(Cause.NOT_IDLE, ""))
    assert (model.sandbox.state, model.order.goal) == ("running", Phase.RUNNING)


def test_the_timeout_spares_a_failed_sandboxs_disk():
    model = Model(timers=Timers(timeout_s=100)).running()
    model.report(phase=Phase.STOPPED)
    assert model.after(1000).tick() == []
