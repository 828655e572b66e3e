import time
from datetime import datetime, timedelta

import pytest

from tests.snapshots.workspace import Workspace
from tests.stacks import eventually


@eventually
def wait_for(box, state):
    assert box.state == state


def suspends(box):
    return box.api.history(sandbox_id=box.id, type="sandbox.suspended")


def test_a_silent_command_that_is_waited_on_or_kept_awake_is_activity(api):
    waited_on, kept, paused, doomed = (Workspace(api) for _ in range(4))
    paused.do("pause")
    detached = {"shell": "mkfifo stop; read < stop", "keep_awake": True}
    api.post(f"/v1/sandboxes/{kept.id}/commands", json=detached).raise_for_status()
    api.patch(f"/v1/sandboxes/{doomed.id}", json={"on_idle": "delete"})
    waited_on.advance()
    for box in (waited_on, kept, paused, doomed):
        api.patch(f"/v1/sandboxes/{box.id}", json={"idle_timeout_s": 5}).raise_for_status()

    assert api.output(waited_on.id, "sleep 20; echo done") == "done"
    assert suspends(waited_on) == suspends(kept) == []
    api.run(kept.id, "echo > stop")
    # Polling their state all the while, which is no activity.
    for box in (waited_on, kept, paused):
        wait_for(box, "suspended")
    wait_for(doomed, "deleted")
    waited_on.advance()


@pytest.mark.parametrize("on_idle", ["suspend", "delete"])
def test_a_call_that_comes_just_before_the_idle_order_saves_the_sandbox(
    api, stack, crash_points, on_idle
):
    box = Workspace(api)
    pid = stack.pid("scheduler")
    # The scheduler dies between its decision and its order, which leaves time for a call.
    (crash_points / "scheduler.recorded.operation.started").touch()
    api.patch(f"/v1/sandboxes/{box.id}", json={"idle_timeout_s": 2, "on_idle": on_idle})

    @eventually
    def has_decided():
        assert stack.pid("scheduler") != pid

    has_decided()
    with api.events("POST", f"/v1/sandboxes/{box.id}/commands", json={"shell": "sleep 300"}):
        with api.events("GET", f"/v1/events?sandbox_id={box.id}&type=operation.failed") as stream:
            assert next(stream)[2]["data"]["failure"]["cause"] == "not_idle"
        box.advance()


def test_a_timeout_is_a_hard_deadline_that_survives_restarts(api, stack):
    # The clocks start last: on a busy host, making the two takes longer than their timeouts.
    deleted, suspended = Workspace(api), Workspace(api)
    timers = {"timeout_s": 6, "on_timeout": "suspend"}
    api.patch(f"/v1/sandboxes/{suspended.id}", json=timers).raise_for_status()
    doomed = api.patch(f"/v1/sandboxes/{deleted.id}", json={"timeout_s": 6}).json()
    deadline = datetime.fromisoformat(doomed["timeout_at"])
    for name in ("scheduler", "worker"):
        stack.kill(name)
    path = f"/v1/sandboxes/{suspended.id}/commands"
    api.post(path, json={"shell": "sleep 300", "keep_awake": True})
    wait_for(deleted, "deleted")
    wait_for(suspended, "suspended")
    (event,) = eventually(lambda: api.history(sandbox_id=deleted.id, type="sandbox.deleted"))()
    assert datetime.fromisoformat(event["time"]) >= deadline


def test_a_timeout_that_comes_with_the_create_runs_out(api):
    # Not waited for: on a busy host the timeout may come first.
    sandbox_id = api.begin_create(timeout_s=4).json()["sandbox_id"]

    @eventually
    def is_deleted():
        assert api.info(sandbox_id)["state"] == "deleted"

    is_deleted()


def test_the_idle_clock_survives_a_restart_of_the_worker(api, stack):
    box = Workspace(api, idle_timeout_s=None)
    last_call = datetime.now().astimezone()
    time.sleep(10)
    stack.kill("worker")
    api.patch(f"/v1/sandboxes/{box.id}", json={"idle_timeout_s": 10})
    wait_for(box, "suspended")
    requested = api.history(sandbox_id=box.id, type="operation.requested")[-1]
    assert requested["data"]["options"] == {"reason": "idle"}
    # A clock that began again at the restart could not have run out before this.
    assert datetime.fromisoformat(requested["time"]) < last_call + timedelta(seconds=20)


def test_checkpoints_roll_and_a_snapshot_expires(api):
    box = Workspace(api)
    box.advance()
    brief = box.do("snapshots", ttl_s=2)["snapshot_id"]
    api.patch(f"/v1/sandboxes/{box.id}", json={"checkpoint_every_s": 1, "checkpoints_kept": 2})

    @eventually
    def rolled():
        assert len(api.history(sandbox_id=box.id, type="snapshot.deleted")) >= 3

    rolled()
    api.patch(f"/v1/sandboxes/{box.id}", json={"checkpoint_every_s": None})
    box.do("pause")
    listed = api.get("/v1/snapshots", params={"sandbox_id": box.id}).json()["items"]
    assert [each["kind"] for each in listed] == ["checkpoint"] * 2
    assert api.get(f"/v1/snapshots/{brief}").status_code == 404
    box.do("rollback", snapshot_id=listed[0]["id"])
    box.advance()
