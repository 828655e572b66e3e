"""A sandbox's change of size, and the room that it takes."""

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.placement import Account, Quota, Worker, over_quota, place
from sandlot_shared.domain.sandbox.capacity import demand_of, reservation_of
from sandlot_shared.domain.sizes import Size
from sandlot_shared.domain.usage import Meter
from sandlot_shared.protocol.messages import Phase
from tests.store.samples import STATUS
from tests.unit.domain.model import CAPTURE, NO_ROOM, WORKER, Model

MORE_MEMORY = {"memory_mib": 2048, "restart": True}
NO_BOOT = {"phase": Phase.STOPPED, "failure": Failure(Cause.START_FAILED, "")}


def worker(name, memory_used_mib, slots_used=1, **status):
    limits = {"slots": 1, "memory_mib": 4096, "largest": Size(4, 4096, 100_000)}
    return Worker(name, replace(STATUS, **limits | status), True, slots_used, memory_used_mib)


def test_a_disk_grows_in_the_same_vm_once_there_is_room():
    model = Model().running()
    before, resize = model.order, model.request("resize", disk_mib=8192)
    assert model.order == before and reservation_of(model.sandbox).size == Size()

    order, reservation = model.place().order, reservation_of(model.sandbox)
    assert (order.size.disk_mib, order.instance, order.start) == (8192, before.instance, None)
    assert reservation.size.disk_mib == 8192 and reservation.checks_worker
    assert reservation.checks_quota and model.sandbox.spec.size == Size()
    assert model.report() == ["sandbox.resized", "operation.succeeded"]
    assert (model.outcome(resize), model.sandbox.spec.size.disk_mib) == ("succeeded", 8192)


def test_a_restart_boots_the_same_disk_and_usage_follows():
    model = Model().running()
    old = model.sandbox.instance
    resize = model.after(10).request("resize", **MORE_MEMORY)
    start = model.place().order.start
    assert (start.disk_of, start.memory, start.new_identity) == (old, False, False)
    assert start.entrypoint and start.is_replacement
    assert model.report(source="boot")[:2] == ["sandbox.woken", "sandbox.resized"]
    assert (model.order.instance, model.order.start) == (resize, None)
    assert [span.held.memory_mib for span in Meter().advance(model.history, [])] == [512, 2048]


def test_less_needs_no_placement_and_a_failed_boot_leaves_the_old_vm():
    model = Model().running()
    old, resize = model.sandbox.instance, model.request("resize", memory_mib=128, restart=True)
    assert model.sandbox.active and reservation_of(model.sandbox).size == Size()
    model.report(**NO_BOOT)
    assert (model.outcome(resize), model.sandbox.state) == ("start_failed", "running")
    assert (model.order.instance, model.order.size, model.order.start) == (old, Size(), None)


def test_without_room_the_vm_is_never_touched():
    model = Model().running()
    before, resize = model.order, model.request("resize", **MORE_MEMORY)
    model.after(61).apply(NO_ROOM)
    assert (model.outcome(resize), model.order) == ("no_capacity", before)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"cpus": 2}, "add restart: true"),
        ({"disk_mib": 2048, "restart": True}, "cannot shrink"),
    ],
)
def test_what_cannot_be_done_is_refused(options, why):
    with pytest.raises(RequestError, match=why):
        Model().running().request("resize", **options)


def test_a_paused_one_is_refused_and_the_same_size_changes_nothing():
    model = Model().running()
    before, same = model.order, model.request("resize", cpus=1, restart=True)
    assert (model.outcome(same), model.order) == ("succeeded", before)
    model.request("pause")
    model.report()
    with pytest.raises(RequestError, match="is paused; wake it"):
        model.request("resize", disk_mib=8192)


@pytest.mark.parametrize(("options", "memory"), [({"disk_mib": 8192}, True), (MORE_MEMORY, False)])
def test_one_that_outgrows_its_worker_is_suspended_and_starts_on_another(options, memory):
    model = Model().running()
    resize, pause = model.request("resize", **options), model.request("pause")
    assert model.place("w2").order.captures_memory == memory
    model.report(capture=replace(CAPTURE, memory=memory))
    model.transferred()
    order = model.place("w2").order
    assert (order.start.layer_id, order.start.memory) == (model.sandbox.layer.id, memory)
    model.report(worker="w2")
    assert (model.outcome(resize), model.outcome(pause)) == ("succeeded", "running")
    assert model.sandbox.spec.size == order.size != Size()


def test_a_failure_on_the_way_to_another_worker_leaves_it_running_at_its_size():
    model = Model().running()
    resize = model.request("resize", disk_mib=8192)
    model.place("w2").report()
    model.transferred(cause=Cause.STORE_FULL)
    assert (model.outcome(resize), model.sandbox.state) == ("store_full", "running")

    resize = model.request("resize", disk_mib=8192)
    model.place("w2").report()
    model.transferred()
    model.after(61).apply(NO_ROOM)
    assert model.outcome(resize) == "no_capacity" and demand_of(model.sandbox).is_rescue
    model.place().report()
    assert (model.sandbox.state, model.sandbox.spec.size) == ("running", Size())


def test_a_suspended_one_wakes_to_write_out_its_files_before_a_restart():
    model = Model().running().suspended()
    resize = model.request("resize", **MORE_MEMORY)
    assert model.place().order.start.memory and model.order.size == Size()
    model.report()
    assert model.place().order.start.disk_of == model.sandbox.instance
    model.report()
    assert model.outcome(resize) == "succeeded"


def test_a_failed_one_boots_its_disk_where_that_is():
    model = Model().running()
    model.request("resize", **MORE_MEMORY)
    model.report(phase=Phase.STOPPED, failure=Failure(Cause.GUEST_PANIC, ""))
    assert model.place("w2").sandbox.waiting
    assert model.place().order.start.disk_of and not model.order.start.memory
    model.report()
    assert (model.sandbox.state, model.sandbox.spec.size.memory_mib) == ("running", 2048)


@pytest.mark.parametrize(("memory", "size"), [(True, Size()), (False, Size(1, 2048, 8192))])
def test_a_snapshots_memory_brings_back_its_size(memory, size):
    model = Model().running()
    model.stored("snapshot")
    model.request("resize", disk_mib=8192, **MORE_MEMORY)
    model.place().report()
    (snapshot,) = model.snapshots
    model.request("rollback", origin=snapshot.layer, size=snapshot.size, memory=memory)
    assert model.order.size == size
    model.report()
    assert model.sandbox.spec.size == size


def test_a_restore_goes_back_to_the_size_of_what_was_stored():
    model = Model(on_worker_lost="restore").running().suspended()
    model.request("resize", disk_mib=8192)
    model.place().report()
    model.apply(Lose(WORKER, "it is gone", "oplost"))
    assert [each.size for each in model.snapshots] == [Size()] == [demand_of(model.sandbox).size]
    model.place("w2").report(worker="w2")
    assert (model.sandbox.state, model.sandbox.spec.size) == ("running", Size())


def test_placement_counts_only_what_is_added_and_prefers_the_vms_own_worker():
    model = Model().running()
    model.request("resize", **MORE_MEMORY)
    demand, empty = demand_of(model.sandbox), worker("empty", 0, 0)
    assert place(demand, [empty, own := worker(WORKER, 2560)]) == own
    assert place(demand, [empty, full := worker(WORKER, 2561)]) == empty
    foreign = worker("foreign", 0, 0, architecture="other")
    assert place(demand, [foreign, full]).failure.cause == Cause.NO_CAPACITY

    def refusal(memory_mib, used_mib):
        return over_quota(demand, Account(Quota(sandboxes=1, memory_mib=memory_mib), 1, used_mib))

    assert refusal(2048, 512) is None
    assert not refusal(2048, 1024).hopeless and refusal(2047, 512).hopeless
