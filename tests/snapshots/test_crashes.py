"""Each service dies at each step, and the sandbox comes back in its newest state."""

import pytest

from tests.api_fixtures import WAIT, Api, succeeded
from tests.chaos.hosts import frozen
from tests.snapshots.test_volumes import NOTES, committed_notes, mount, new_volume
from tests.snapshots.workspace import Workspace, empty_layer_cache
from tests.stacks import eventually
from tests.support import vmm_pids

IN_SUSPEND = [
    "worker.capture.frozen",
    "worker.capture.written",
    "worker.captured",
    "scheduler.answered.suspend.worker",
    "scheduler.recorded.sandbox.captured",
    "snapshotter.store.chunk",
    "snapshotter.store.before_manifest",
    "snapshotter.store.after_manifest",
    "scheduler.answered.suspend.store",
    "scheduler.recorded.sandbox.suspended",
    "worker.release",
]
IN_WAKE = [
    "scheduler.recorded.sandbox.placed",
    "scheduler.recorded.sandbox.fetching",
    "snapshotter.fetch.chunk",
    "snapshotter.fetch.done",
    "scheduler.answered.wake.fetch",
    "scheduler.recorded.sandbox.fetched",
    "worker.restore.loaded",
    "worker.started",
    "scheduler.recorded.sandbox.woken",
]


@pytest.fixture(scope="module")
def box(stack):
    with Api(stack) as api:
        yield Workspace(api)


@pytest.fixture
def arm(stack, crash_points):
    """Fails the test unless the service really died there."""

    def arm_one(point):
        service = point.partition(".")[0]
        pid = stack.pid(service)
        (crash_points / point).touch()

        @eventually
        def has_crashed():
            assert not (crash_points / point).exists() and stack.pid(service) != pid

        return has_crashed

    yield arm_one
    for point in crash_points.iterdir():
        point.unlink()


@eventually
def has_one_vm(stack, box):
    assert len(vmm_pids(stack)[box.id]) == 1


@pytest.mark.parametrize("point", IN_SUSPEND)
def test_a_crash_in_a_suspend(stack, box, arm, point):
    box.advance()
    has_crashed = arm(point)
    box.do("suspend")
    has_crashed()
    box.advance()
    has_one_vm(stack, box)


@pytest.mark.parametrize("point", IN_WAKE)
def test_a_crash_in_a_wake(stack, box, arm, point):
    box.advance()
    box.do("suspend")
    empty_layer_cache(stack, "ly*")
    has_crashed = arm(point)
    box.do("wake")
    has_crashed()
    box.advance()
    has_one_vm(stack, box)


@pytest.mark.parametrize("point", ["worker.started", "scheduler.recorded.sandbox.rolled_back"])
def test_a_crash_in_a_rollback(stack, box, arm, point):
    snapshot_id = box.do("snapshots")["snapshot_id"]
    box.copy(box.id).advance()
    has_crashed = arm(point)
    box.do("rollback", snapshot_id=snapshot_id)
    has_crashed()
    box.advance()
    has_one_vm(stack, box)
    box.api.delete(f"/v1/snapshots/{snapshot_id}")


def test_a_crash_in_a_fork(box, arm):
    has_crashed = arm("scheduler.recorded.sandbox.placed")
    children = box.do("fork", count=2)["sandbox_ids"]
    has_crashed()
    assert len(children) == 2
    for child in children:
        box.copy(child).advance()
        box.api.do("delete", child)


@pytest.mark.parametrize("verb", ["suspend", "wake"])
def test_the_api_dies_while_an_operation_runs(stack, box, verb):
    box.do("wake" if verb == "suspend" else "suspend")
    with frozen([stack.pid("worker")]):
        answer = box.api.post(f"/v1/sandboxes/{box.id}/{verb}")
        stack.kill("api")
    assert box.api.finish(answer)["state"] == "succeeded"
    box.advance()


def test_a_volume_stays_whole_through_the_workers_crashes(api, arm):
    new_volume(api, "crashing")
    has_crashed = arm("worker.started")
    box = api.create(volumes=mount("crashing"))
    has_crashed()
    api.output(box, NOTES.format("a"))

    # By then the volume's layer is in the cache, and the memory that goes with it is not.
    has_crashed = arm("worker.capture.written")
    api.do("suspend", box)
    has_crashed()
    api.output(box, NOTES.format("b"))

    # A paused guest cannot sync for the delete, so it has done that before.
    api.do("pause", box)
    api.do("delete", box)
    assert committed_notes(api, "crashing") == ["a", "b"]
    succeeded(api.delete("/v1/volumes/crashing", params=WAIT))
