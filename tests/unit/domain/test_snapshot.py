"""A snapshot's own stream: it is taken or copied, and then deleted or expires."""

import pytest

from sandlot_shared.domain.commands import Tick
from sandlot_shared.domain.errors import Cause, Code, RequestError
from sandlot_shared.domain.events import Timers
from sandlot_shared.domain.sandbox.requests import MAX_SNAPSHOTS
from sandlot_shared.domain.snapshot.commands import Create, Delete, Discard, StartCopy
from sandlot_shared.domain.snapshot.state import describe_snapshot
from tests.unit.domain.model import FOREIGN_LAYER, TIMEOUT_S, CopyModel, Model, Streams


def taken(**options):
    model = Model().running()
    model.stored("snapshot", **options)
    return model, model.snapshots[0]


def test_it_is_created_together_with_the_end_of_its_sandboxs_operation():
    model = Model().running()
    operation_id = model.request("snapshot", name="mine")
    model.report()
    assert model.snapshots == []
    assert model.transferred() == ["sandbox.stored", "snapshot.created", "operation.succeeded"]
    (snapshot,) = model.snapshots
    assert model.operations[operation_id].result["snapshot_id"] == snapshot.id
    assert (snapshot.name, snapshot.kind, snapshot.layer) == ("mine", "manual", model.sandbox.layer)
    assert [event.type for event, _ in model.streams.history_of(snapshot.id)] == [
        "snapshot.created"
    ]
    assert model.streams.states[snapshot.id].subject == model.id


def test_a_failed_store_opens_no_stream():
    model = Model().running()
    model.request("snapshot")
    model.report()
    model.transferred(cause=Cause.STORE_FULL)
    assert (list(model.streams.states), model.streams.layers_in_use) == ([model.id], set())


def test_one_of_a_suspended_sandbox_shares_its_layer_and_needs_no_worker():
    model = Model().running().suspended()
    order, operation_id = model.order, model.request("snapshot")
    assert (model.outcome(operation_id), model.order) == ("succeeded", order)
    assert model.snapshots[0].layer == model.sandbox.layer


def test_it_keeps_its_layer_after_its_sandbox_is_deleted_and_until_it_is_deleted_itself():
    model, snapshot = taken()
    model.request("delete")
    model.report()
    assert model.streams.layers_in_use == {snapshot.layer.id}
    version = model.sandbox.version
    model.streams.delete_snapshot(snapshot.id)
    assert (model.streams.layers_in_use, model.sandbox.version) == (set(), version)


def test_a_delete_does_not_wait_behind_its_sandboxs_operations():
    model, snapshot = taken(name="mine")
    model.request("suspend")
    assert model.streams.apply(snapshot.id, Delete("opdelete")) == [
        "operation.requested",
        "snapshot.deleted",
        "operation.succeeded",
    ]
    operation = model.operations["opdelete"]
    assert (operation.target_id, operation.sandbox_id) == (snapshot.id, None)
    assert operation.result == {"snapshot_id": snapshot.id}
    assert model.streams.states[snapshot.id].name is None


def test_a_rollback_that_is_queued_keeps_the_layer_of_a_deleted_snapshot():
    model, snapshot = taken()
    model.stored("snapshot")
    model.request("pause")
    model.request("rollback", origin=snapshot.layer)
    model.streams.delete_snapshot(snapshot.id)
    assert snapshot.layer.id in model.streams.layers_in_use


def test_once_deleted_it_is_neither_deleted_again_nor_brought_back():
    model, snapshot = taken()
    streams = model.streams
    streams.delete_snapshot(snapshot.id)
    assert streams.delete_snapshot(snapshot.id) == ["operation.requested", "operation.succeeded"]
    assert streams.apply(snapshot.id, Discard()) == []
    assert streams.apply(snapshot.id, Create(snapshot)) == []


@pytest.mark.parametrize("command", [Delete("op1"), Discard(), Tick("op1"), StartCopy("w1")])
def test_no_other_command_opens_a_stream(command):
    assert Streams().apply("snnone", command) == []


@pytest.mark.parametrize(("ttl_s", "expected"), [(5, ["snapshot.deleted"]), (None, [])])
def test_it_expires_after_its_ttl(ttl_s, expected):
    model, snapshot = taken(ttl_s=ttl_s)
    assert model.after(4).streams.apply(snapshot.id, Tick("opunused")) == []
    assert model.after(1).streams.apply(snapshot.id, Tick("opunused")) == expected
    assert model.streams.apply(snapshot.id, Tick("opunused")) == []


def test_a_deleted_checkpoint_no_longer_counts_among_those_kept():
    model = Model(timers=Timers(checkpoints_kept=2)).running()
    for _ in range(2):
        model.stored("snapshot", reason="checkpoint")
    oldest, newest = model.snapshots
    model.streams.delete_snapshot(newest.id)
    model.stored("snapshot", reason="checkpoint")
    assert (len(model.snapshots), model.snapshots[0]) == (2, oldest)


def test_the_limit_counts_queued_snapshots_and_not_deleted_ones():
    model = Model().running()
    for _ in range(MAX_SNAPSHOTS - 1):
        model.stored("snapshot")
    model.request("snapshot")
    with pytest.raises(RequestError, match=f"{MAX_SNAPSHOTS} snapshots"):
        model.request("snapshot")
    model.streams.delete_snapshot(model.snapshots[0].id)
    assert model.outcome(model.request("snapshot")) == "queued"


def test_a_copy_holds_its_name_at_once_and_is_usable_only_when_stored():
    model = CopyModel(name="mine")
    assert (model.outcome(model.copy), model.state.name, model.transfer) == ("queued", "mine", None)
    assert model.apply(StartCopy("w1")) == ["snapshot.copying", "operation.started"]
    assert (model.state.usable, model.transfer.foreign.layer) == (None, FOREIGN_LAYER)
    (use,) = model.state.layer_uses.values()
    assert (use.stored, use.public_layers) == (False, FOREIGN_LAYER.public_layers)

    assert model.transferred() == ["snapshot.created", "operation.succeeded"]
    snapshot = model.state.usable
    assert (snapshot.layer.id, snapshot.layer.family) == (use.id, model.id)
    assert model.state.layer_uses[use.id].stored
    info = describe_snapshot(snapshot)
    assert (info.name, info.sandbox_id, info.template, info.cpus) == ("mine", None, "app", 2)
    assert model.operations[model.copy].result["snapshot_id"] == model.id


def test_a_copy_ignores_what_is_repeated_or_comes_from_another_worker():
    model = CopyModel().place()
    transfer = model.transfer
    assert model.apply(model.request) == model.apply(StartCopy("w2")) == []
    assert model.transferred(worker="w2") == []
    model.transferred()
    assert model.transferred(transfer) == model.transferred(transfer, Cause.STORE_FULL) == []


@pytest.mark.parametrize("outcome", ["store_full", "timed_out"])
def test_a_copy_that_fails_frees_its_name_and_its_layer(outcome):
    model = CopyModel(name="mine").place()
    late = model.transfer
    assert model.after(TIMEOUT_S - 1).expire() == []
    if outcome == "timed_out":
        model.after(1).expire()
    else:
        model.transferred(cause=Cause.STORE_FULL)
    assert (model.outcome(model.copy), model.transferred(late)) == (outcome, [])
    assert (model.state.name, model.state.usable, model.state.layer_uses) == (None, None, {})


def test_a_copy_waits_ten_minutes_for_a_live_worker():
    model = CopyModel()
    assert model.after(599).apply(StartCopy(None)) == model.expire() == []
    model.after(1).apply(StartCopy(None))
    assert model.outcome(model.copy) == "no_capacity"


def test_an_unfinished_copy_cannot_be_deleted():
    model = CopyModel().place()
    with pytest.raises(RequestError) as refusal:
        model.streams.delete_snapshot(model.id)
    assert refusal.value.code == Code.NOT_FOUND
