"""A heartbeat tells the scheduler which rank an order needs to destroy a VM that is starting."""

from types import SimpleNamespace

import pytest

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import Order, Phase, Report
from sandlot_worker.sandboxes.manager import SandboxManager
from sandlot_worker.sandboxes.records import SandboxRecord

ORDER = Order(sandbox_id="bd", epoch=1, version=6, goal=Phase.RUNNING, size=Size())
ASKED_FOR_FETCH = Report(sandbox_id="bd", epoch=1, version=3, phase=Phase.STOPPED, lacks_layer=True)
READY = Report(sandbox_id="bd", epoch=1, version=6, phase=Phase.RUNNING)


@pytest.mark.parametrize(
    ("report", "starting"),
    [(None, {"bd": ORDER.rank}), (ASKED_FOR_FETCH, {"bd": ORDER.rank}), (READY, {})],
)
def test_a_vm_is_listed_as_starting_until_its_start_is_answered(report, starting):
    manager = SandboxManager(SimpleNamespace(records=None), print)
    manager._runners["bd"] = SimpleNamespace(record=SandboxRecord(ORDER, report=report))
    assert manager.starting() == starting
