"""VMs that end on a worker that is still there, as after its host's reboot."""

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.id_kinds import numbered_id
from sandlot_shared.domain.placement import NoRoom, Worker, place
from sandlot_shared.domain.sandbox.capacity import demand_of
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.runtime.ids import Kind, is_id, new_id
from tests.store.samples import STATUS
from tests.unit.domain.model import WORKER, Model

HOST_FAULTS = [Cause.VM_LOST, Cause.VMM_EXITED, Cause.HOST_OUT_OF_MEMORY, Cause.HOST_DISK_FULL]
GUEST_FAULTS = [Cause.GUEST_SHUTDOWN, Cause.GUEST_PANIC, Cause.GUEST_UNRESPONSIVE]


def with_snapshot(on_worker_lost="restore"):
    model = Model(on_worker_lost=on_worker_lost).running()
    model.stored("snapshot")
    return model


def end(model, cause=Cause.VM_LOST):
    return model.report(phase=Phase.STOPPED, failure=Failure(cause, ""))


@pytest.mark.parametrize("cause", HOST_FAULTS)
def test_a_vm_that_its_host_lost_is_restored(cause):
    model = with_snapshot()
    end(model, cause)
    assert model.place().order.start.layer_id == model.snapshots[0].layer.id
    assert model.report(source="snapshot") == ["sandbox.restored", "operation.succeeded"]
    assert (model.sandbox.state, model.sandbox.newest_snapshot_id) == ("running", None)


@pytest.mark.parametrize(
    ("on_worker_lost", "cause"),
    [*(("fail", each) for each in HOST_FAULTS), *(("restore", each) for each in GUEST_FAULTS)],
)
def test_one_that_stays_failed_names_its_newest_snapshot(on_worker_lost, cause):
    model = with_snapshot(on_worker_lost)
    assert end(model, cause) == ["sandbox.failed"]
    assert model.sandbox.newest_snapshot_id == model.snapshots[0].id


def test_a_disk_is_not_given_up_for_the_template_that_it_came_from():
    source = with_snapshot().after(60)
    template = source.sandbox.layer
    model = Model(source.streams, "sb2", origin=template, on_worker_lost="restore")
    assert model.running().sandbox.layer == template
    assert end(model) == ["sandbox.failed"]
    model.request("wake", memory=False)
    assert model.place().order.start.disk_of == model.creation


def test_a_restore_that_fails_leaves_the_disk_to_boot_from():
    model = with_snapshot()
    instance = model.sandbox.instance
    end(model)
    fleet = [Worker("emptier", STATUS, True, 0, 0), Worker(WORKER, STATUS, True, 0, 1024)]
    assert place(demand_of(model.sandbox), fleet[:1]).id == "emptier"
    full = replace(fleet[1], slots_used=STATUS.slots)
    assert isinstance(place(demand_of(model.sandbox), [fleet[0], full]), NoRoom)
    assert place(demand_of(model.sandbox), [fleet[0], replace(full, live=False)]).id == "emptier"
    while model.sandbox.operations:
        assert place(demand_of(model.sandbox), fleet).id == WORKER
        end(model.place(), Cause.START_FAILED)
        assert (model.sandbox.worker_id, model.order.instance) == (WORKER, instance)
    model.request("wake", memory=False)
    assert model.place().order.start.disk_of == instance


@pytest.mark.parametrize(("lasts_s", "restores"), [(1, 3), (300, 6)])
def test_a_vm_that_keeps_ending_at_once_is_not_restored_for_ever(lasts_s, restores):
    model = with_snapshot()
    for _ in range(6):
        end(model.after(lasts_s), Cause.VMM_EXITED)
        model.running()
    assert [event.type for event, _ in model.history].count("sandbox.restored") == restores


@pytest.mark.parametrize("has_older", [False, True])
def test_a_capture_that_is_stored_after_the_end_is_the_one_restored(has_older):
    model = with_snapshot() if has_older else Model(on_worker_lost="restore").running()
    model.request("snapshot")
    model.report()
    end(model)
    model.transferred()
    newest = model.snapshots[-1]
    assert (model.sandbox.newest_snapshot_id, len(model.sandbox.operations)) == (newest.id, 1)
    assert model.place().order.start.layer_id == newest.layer.id


def test_a_restore_leaves_out_the_memory_that_the_vm_started_without():
    model = Model(on_worker_lost="restore").running().suspended()
    model.request("wake", memory=False)
    end(model.running())
    assert not model.place().order.start.memory
    model.running().stored("snapshot")
    end(model)
    assert model.place().order.start.memory


def test_each_restore_has_an_id_of_its_own_in_the_sandboxs_region():
    sandbox_id = new_id(Kind.SANDBOX, "far")
    made = {numbered_id(Kind.OPERATION, sandbox_id, version) for version in range(100)}
    assert len(made) == 100
    assert all(is_id(each, Kind.OPERATION) and each.endswith("far") for each in made)
