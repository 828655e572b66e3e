"""Default checkpoints, and the way back to them after a host has lost its VMs."""

import os
import signal
import time

import pytest

from tests.api_fixtures import WAIT, refused
from tests.snapshots.workspace import Workspace, stored_files
from tests.stack.test_private_stack import kill_supervisor
from tests.stacks import eventually, footprint
from tests.support import vmm_pids

EVERY_S = 3


@pytest.fixture(scope="module")
def stack(start_stack):
    return start_stack(checkpoint_every_s=EVERY_S, collect_after_s=0)


def checkpoints_of(api, sandbox_id):
    return api.history(sandbox_id=sandbox_id, type="snapshot.created")


@eventually
def wait_for(api, sandbox_id, event_type, count=1):
    assert len(api.history(sandbox_id=sandbox_id, type=event_type)) >= count


def test_only_a_changed_sandbox_gets_one_and_nobody_notices(api, stack):
    untouched, turned_off = api.create(), Workspace(api, checkpoint_every_s=None)
    box = Workspace(api)
    assert api.info(box.id)["checkpoint_every_s"] == EVERY_S
    # It prints as it goes, and ends only after a checkpoint has been taken in its middle.
    path = f"/v1/sandboxes/{box.id}/commands"
    script = "mkfifo go; echo before; read -r word < go; echo $word"
    command = api.post(path, json={"shell": script}).json()
    box.advance()
    wait_for(api, box.id, "snapshot.created", len(checkpoints_of(api, box.id)) + 1)
    api.output(box.id, "echo after > go")
    ended = api.get(f"{path}/{command['id']}", params=WAIT).json()
    assert (ended["exit_code"], ended["stdout"]) == (0, "before\nafter\n")

    @eventually
    def checkpoints_stop():
        history = api.history(sandbox_id=box.id, type="operation.*")
        time.sleep(3 * EVERY_S)
        assert api.history(sandbox_id=box.id, type="operation.*") == history

    checkpoints_stop()
    assert checkpoints_of(api, untouched) == checkpoints_of(api, turned_off.id) == []
    api.do("delete", box.id)
    assert api.get("/v1/snapshots").json()["items"] == []

    @eventually
    def freed():
        assert not stored_files(stack)

    freed()


def test_checkpoints_do_not_keep_an_idle_sandbox_awake(api):
    box = api.create(checkpoint_every_s=1)
    wait_for(api, box, "snapshot.created")
    api.patch(f"/v1/sandboxes/{box}", json={"idle_timeout_s": 8})
    wait_for(api, box, "sandbox.suspended")


def test_after_a_power_cut_those_that_asked_for_it_are_restored(api, stack):
    restored = Workspace(api, on_worker_lost="restore")
    plain = Workspace(api, checkpoint_every_s=None)
    for box in restored, plain:
        box.advance()
    restored.do("snapshots")
    snapshot_id = plain.do("snapshots")["snapshot_id"]

    kill_supervisor(stack)
    services = [stack.pid(name) for name in ("worker", "scheduler", "api", "snapshotter")]
    for pid in (*services, *(pid for pids in vmm_pids(stack).values() for pid in pids)):
        os.kill(pid, signal.SIGKILL)

    @eventually
    def no_vm_is_left():
        assert not footprint(stack.data_dir).vmms

    no_vm_is_left()
    stack.up()

    wait_for(api, restored.id, "sandbox.restored")
    restored.advance()
    wait_for(api, plain.id, "sandbox.failed")
    info = api.info(plain.id)
    assert (info["cause"], info["newest_snapshot_id"]) == ("vm_lost", snapshot_id)
    answer = api.post(f"/v1/sandboxes/{plain.id}/commands", json={"shell": "true"})
    refused(answer, 409, "wrong_state", snapshot_id)
    plain.do("rollback", snapshot_id=snapshot_id)
    plain.advance()

    restored.do("snapshots")
    os.kill(*vmm_pids(stack)[restored.id], signal.SIGKILL)
    wait_for(api, restored.id, "sandbox.restored", 2)
    restored.advance()
