import pytest

from sandlot_shared.domain.built_ins import BOOT_SCRIPT_TIMEOUT_S, BUILT_INS, PREPARE_TIMEOUT_S
from sandlot_shared.domain.placement import place
from sandlot_shared.domain.sandbox.capacity import demand_of
from tests.unit.domain.model import TIMEOUT_S, Model
from tests.unit.domain.test_placement import worker


def test_a_create_goes_to_a_worker_that_has_prepared_its_template():
    knowing = {"templates": tuple(BUILT_INS)}
    fleet = [
        worker("of an earlier release"),
        worker("warm", pool_ready=1, **knowing),
        worker("prepared", memory_used_mib=1024, prepared_templates=("base", "dev"), **knowing),
    ]
    demand = demand_of(Model(template="dev").sandbox)
    assert (place(demand, fleet).id, place(demand, fleet[:2]).id) == ("prepared", "warm")


@pytest.mark.parametrize(
    ("template", "extra_s"), [("base", 0), ("docker", PREPARE_TIMEOUT_S + BOOT_SCRIPT_TIMEOUT_S)]
)
def test_a_create_has_time_for_its_template_to_be_built(template, extra_s):
    model = Model(template=template).place()
    assert model.order.start.template == template
    assert model.after(TIMEOUT_S + extra_s - 1).expire() == []
    model.after(1).expire()
    assert model.outcome(model.creation) == "timed_out"


def test_a_boot_from_the_disk_has_time_for_its_script():
    model = Model(template="docker").running().suspended()
    wake = model.request("wake", memory=False)
    assert model.place().after(TIMEOUT_S + BOOT_SCRIPT_TIMEOUT_S - 1).expire() == []
    model.after(1).expire()
    assert model.outcome(wake) == "timed_out"
