from datetime import timedelta

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.placement import (
    Account,
    Demand,
    GiveUpWaiting,
    Origin,
    Quota,
    Worker,
    never_fits,
    over_quota,
    place,
)
from sandlot_shared.domain.sandbox.capacity import demand_of
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import HostHealth, Phase
from tests.store.samples import STATUS
from tests.unit.domain.model import CAPTURE, NO_ROOM, WORKER, Model


def worker(name, live=True, slots_used=0, memory_used_mib=0, **status):
    return Worker(name, replace(STATUS, **status), live, slots_used, memory_used_mib)


def test_a_warm_clone_outweighs_free_memory_for_the_pool_size_alone():
    fleet = [worker("empty"), worker("warm", memory_used_mib=1024, pool_ready=1)]
    assert place(demand_of(Model().sandbox), fleet).id == "warm"
    assert place(demand_of(Model(size=Size(memory_mib=256)).sandbox), fleet).id == "empty"


def test_a_warm_clone_of_the_origin_outweighs_its_bytes_if_memory_is_restored():
    fleet = [worker("holder"), worker("warm", memory_used_mib=1024, pooled_layers=("ly1",))]
    for memory, chosen in (True, "warm"), (False, "holder"):
        origin = Origin("ly1", "holder", CAPTURE, memory)
        demand = replace(demand_of(Model().sandbox), origin=origin)
        assert place(demand, fleet, {"holder"}).id == chosen


def test_no_room_says_why_for_each_worker():
    fleet = [
        worker("a", live=False),
        worker("b", slots_used=STATUS.slots),
        worker("c", memory_used_mib=STATUS.memory_mib - 511),
    ]
    assert place(demand_of(Model().sandbox), fleet).failure.message == (
        "no worker had room: 1 not answering, 1 out of slots, 1 out of memory"
    )


def test_a_worker_that_is_short_of_disk_or_memory_gets_nothing():
    health = HostHealth(
        disk_free_mib=1, disk_total_mib=9, memory_available_mib=1, memory_total_mib=9
    )
    fleet = [
        worker("a", health=replace(health, pressure="disk")),
        worker("b", health=replace(health, pressure="memory")),
        replace(worker("c", disk_mib=Size().disk_mib), disk_used_mib=1),
    ]
    assert place(demand_of(Model().sandbox), fleet).failure.message == (
        "no worker had room: 1 short of disk on its host, 1 short of memory on its host, "
        "1 out of disk"
    )
    well = worker("d", health=health, disk_mib=Size().disk_mib)
    assert place(demand_of(Model().sandbox), [*fleet, well]) == well


def test_a_disk_counts_once_against_the_quota():
    disk_mib, model = Size().disk_mib, Model()
    full = Account(Quota(disk_mib=disk_mib), disk_used_mib=disk_mib)
    waits = over_quota(demand_of(model.sandbox), full)
    assert "MiB of disk" in waits.failure.message and not waits.hopeless
    assert over_quota(demand_of(model.sandbox), Account(Quota(disk_mib=disk_mib - 1))).hopeless

    model.running().report(phase=Phase.STOPPED)
    model.request("wake", memory=False)
    holder = worker(WORKER, disk_mib=disk_mib)
    assert (
        over_quota(demand_of(model.sandbox), full),
        place(demand_of(model.sandbox), [holder]),
    ) == (None, holder)


def test_a_wake_prefers_the_worker_with_the_bytes_and_needs_one_that_can_load_them():
    model = Model().running().suspended()
    model.request("wake")
    holder, emptier = worker(WORKER, memory_used_mib=1024), worker("other")
    assert place(demand_of(model.sandbox), [emptier, holder]).id == WORKER
    assert (
        place(demand_of(model.sandbox), [emptier, worker(WORKER, compatibility="new")]).id
        == "other"
    )
    stranded = place(demand_of(model.sandbox), [worker(WORKER, compatibility="new")])
    assert stranded.hopeless and "qemu 7.2" in stranded.failure.message


def test_a_disk_boots_on_any_vmm_of_its_architecture():
    model = Model().running().suspended()
    model.request("wake", memory=False)
    assert place(demand_of(model.sandbox), [worker("other", compatibility="new")]).id == "other"
    stranded = place(demand_of(model.sandbox), [worker("other", architecture="aarch64")])
    assert stranded.hopeless and "needs an x86_64 worker" in stranded.failure.message


@pytest.mark.parametrize("field", Size.__struct_fields__)
def test_a_size_that_never_fits_names_its_field_and_the_limit(field):
    limit = getattr(STATUS.largest, field)
    full = [worker("a", live=False, slots_used=STATUS.slots)]
    assert never_fits(Size(**{field: limit}), "base", full) is None
    reason = never_fits(Size(**{field: limit + 1}), "base", full)
    assert reason.startswith(field) and reason.endswith(str(limit))


def test_a_demand_needs_a_built_in_template_only_if_it_names_one():
    now, bare = Model().sandbox.created_at, worker("bare", templates=())
    build = Demand("tp1", "op1", "tn", Size(), now, now + timedelta(seconds=1))
    assert place(build, [bare]) == bare
    assert "unfit" in place(replace(build, template="base"), [bare]).failure.message
    assert never_fits(Size(), "other", [worker("a")]).startswith("template:")


def test_giving_up_on_one_operation_spares_the_next():
    model = Model()
    assert model.apply(GiveUpWaiting(NO_ROOM.failure, True, "opearlier")) == []
    assert "operation.failed" in model.apply(GiveUpWaiting(NO_ROOM.failure, True, model.creation))
