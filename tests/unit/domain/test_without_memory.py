import pytest
from msgspec.structs import replace

from sandlot_shared.domain.commands import Tick
from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.events import Failure, Timers
from sandlot_shared.domain.sandbox.capacity import demand_of
from sandlot_shared.protocol.messages import Phase
from tests.unit.domain.model import CAPTURE, Model


def suspended_without_memory():
    model = Model().running()
    model.request("suspend", memory=False)
    assert not model.order.captures_memory
    model.report(capture=replace(CAPTURE, memory=False))
    model.transferred()
    return model


def test_a_wake_boots_it_on_any_worker_but_a_call_does_not():
    model = suspended_without_memory()
    with pytest.raises(RequestError, match="suspended without its memory"):
        model.request("wake", reason="call_inside")
    model.request("wake")
    assert not demand_of(model.sandbox).origin.memory
    start = model.place().order.start
    assert (start.memory, start.entrypoint) == (False, True)
    model.report(phase=Phase.STOPPED, lacks_layer=True)
    assert not model.transfer.memory


def test_a_fork_or_a_create_from_it_boots():
    child = Model(origin=suspended_without_memory().sandbox.layer)
    assert not child.place().order.start.memory


@pytest.mark.parametrize("kind", ["suspend", "snapshot"])
def test_it_is_refused_where_the_guest_cannot_sync(kind):
    paused = Model().running()
    paused.request("pause")
    paused.report()
    for model in (paused, Model().running().suspended()):
        with pytest.raises(RequestError, match="its memory may hold files"):
            model.request(kind, memory=False)
    model = suspended_without_memory()
    assert model.outcome(model.request(kind, memory=False)) == "succeeded"


def test_a_deadline_keeps_the_memory_of_a_guest_that_did_not_sync():
    timers = Timers(timeout_s=100, on_timeout="suspend", timeout_keeps_memory=False)
    model = Model(timers=timers).running()
    model.after(100).apply(Tick("first"))
    assert not model.order.captures_memory
    model.report(phase=Phase.RUNNING, failure=Failure(Cause.GUEST_UNRESPONSIVE, ""))
    model.after(30).apply(Tick("second"))
    assert model.order.capture and model.order.captures_memory
