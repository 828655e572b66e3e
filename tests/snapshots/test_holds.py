"""What callers see once a worker has reported that its host is short of memory."""

import msgspec

from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.protocol.messages import Phase, Report
from sandlot_shared.store.projections import sandboxes
from tests.faults.probes import connected
from tests.snapshots.workspace import Workspace
from tests.stacks import eventually


def report_hold(stack, sandbox_id):
    """In the worker's name, since a real shortage would reach the stack's other tests."""
    sandbox = stack.with_store(lambda store: sandboxes.load(store, sandbox_id))
    report = Report(
        sandbox_id=sandbox_id,
        epoch=sandbox.epoch,
        version=sandbox.goal_version,
        instance=sandbox.instance,
        phase=Phase.PAUSED,
        held=Failure(Cause.HOST_OUT_OF_MEMORY, "9 MiB are left"),
    )
    with connected(stack) as (run, _, bus, subjects):
        run(bus.publish(subjects.reports(sandbox.worker_id), msgspec.json.encode(report)))


def test_it_is_suspended_tells_its_follower_why_and_the_next_call_wakes_it(api, stack):
    box = Workspace(api)
    box.advance()
    path = f"/v1/sandboxes/{box.id}/commands"
    with api.events("POST", path, json={"shell": "echo begun; sleep 999"}) as stream:
        assert any(name == "stdout" for name, _, _ in stream)
        report_hold(stack, box.id)
        *_, (name, _, problem) = stream
    assert (name, problem["code"]) == ("error", "unavailable")
    assert "host_out_of_memory: 9 MiB are left" in problem["detail"]

    @eventually
    def suspended():
        assert box.state == "suspended"

    suspended()
    assert "suspended (host_out_of_memory)" in stack.cli("ls").stdout
    box.advance()
    assert api.info(box.id)["cause"] is None
