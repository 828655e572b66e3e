import pytest
from msgspec.structs import replace

from sandlot_shared.events import Spec
from sandlot_shared.placement import Worker, never_fits, place
from sandlot_shared.sizes import Size
from tests.lifecycle.model import WORKER, Model
from tests.store.samples import STATUS

SPEC = Spec(template="base", queue_timeout_s=1)


def worker(name, live=True, slots_used=0, memory_used_mib=0, **status):
    return Worker(name, replace(STATUS, **status), live, slots_used, memory_used_mib)


def test_a_warm_clone_outweighs_free_memory_for_the_pool_size_alone():
    fleet = [worker("empty"), worker("warm", memory_used_mib=1024, pool_ready=1)]
    assert place(Model().sandbox, fleet).id == "warm"
    assert place(Model(size=Size(memory_mib=256)).sandbox, fleet).id == "empty"


def test_no_room_says_why_for_each_worker():
    fleet = [
        worker("a", live=False),
        worker("b", slots_used=STATUS.slots),
        worker("c", memory_used_mib=STATUS.memory_mib - 511),
    ]
    assert place(Model().sandbox, fleet).failure.message == (
        "no worker had room: 1 not answering, 1 out of slots, 1 out of memory"
    )


def test_a_wake_prefers_the_worker_with_the_bytes_and_needs_one_that_can_load_them():
    model = Model().running().suspended()
    model.request("wake")
    holder, emptier = worker(WORKER, memory_used_mib=1024), worker("other")
    assert place(model.sandbox, [emptier, holder]).id == WORKER
    assert place(model.sandbox, [emptier, worker(WORKER, compatibility="new")]).id == "other"
    stranded = place(model.sandbox, [worker(WORKER, compatibility="new")])
    assert stranded.hopeless and "qemu 7.2" in stranded.failure.message


def test_a_disk_boots_on_any_vmm_of_its_architecture():
    model = Model().running().suspended()
    model.request("wake", memory=False)
    assert place(model.sandbox, [worker("other", compatibility="new")]).id == "other"
    stranded = place(model.sandbox, [worker("other", architecture="aarch64")])
    assert stranded.hopeless and "needs an x86_64 worker" in stranded.failure.message


@pytest.mark.parametrize("field", Size.__struct_fields__)
def test_a_size_that_never_fits_names_its_field_and_the_limit(field):
    limit = getattr(STATUS.largest, field)
    full = [worker("a", live=False, slots_used=STATUS.slots)]
    assert never_fits(replace(SPEC, size=Size(**{field: limit})), full) is None
    reason = never_fits(replace(SPEC, size=Size(**{field: limit + 1})), full)
    assert reason.startswith(field) and reason.endswith(str(limit))
