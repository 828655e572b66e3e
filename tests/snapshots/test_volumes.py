"""Volumes through a sandbox's whole life, on real VMs and a real store that collects at once."""

import os
import signal
import time

import pytest

from sandlot_worker.microvm.volumes.mounting import _FLUSH_TIMEOUT_S
from tests.api_fixtures import WAIT, Api, refused, succeeded
from tests.chaos.hosts import frozen
from tests.snapshots.test_default_checkpoints import wait_for
from tests.snapshots.workspace import Workspace, empty_layer_cache, stored_files
from tests.stack_fixtures import running_stack
from tests.stacks import eventually
from tests.support import vmm_pids

# The journal stays open, and is never synced.
NOTES = "exec 3>> /data/notes; echo {} >&3; sleep 1000 > /dev/null 2>&1 &"


def mount(name, read_only=False):
    return [{"name": name, "path": "/data", "read_only": read_only}]


def new_volume(api, name, **body):
    body = {"name": name, "size_mib": 64} | body
    return succeeded(api.post("/v1/volumes", json=body, params=WAIT))["target_id"]


def commit(api, name):
    return succeeded(api.post(f"/v1/volumes/{name}/commit", params=WAIT))["result"]


def notes(api, sandbox_id):
    return api.output(sandbox_id, "echo $(< /data/notes)").split()


def committed_notes(api, name):
    reader = api.create(volumes=mount(name, read_only=True))
    found = notes(api, reader)
    api.do("delete", reader)
    return found


def test_a_volume_follows_its_writer_through_suspend_fork_and_rollback(api, stack):
    volume_id = new_volume(api, "work")
    box = Workspace(api, volumes=mount("work"), name="agent")
    refused(api.begin_create(volumes=mount("work")), 409, "wrong_state", "agent")
    api.output(box.id, NOTES.format("a"))
    assert commit(api, "work")["version"] == 1
    reader = api.create(volumes=mount("work", read_only=True))
    snapshot_id = box.do("snapshots")["snapshot_id"]

    api.output(box.id, NOTES.format("b"))
    box.do("suspend")
    api.do("suspend", reader)
    empty_layer_cache(stack, "ly*")
    box.advance()
    assert (notes(api, box.id), notes(api, reader)) == (["a", "b"], ["a"])

    (child,) = box.do("fork")["sandbox_ids"]
    api.output(child, NOTES.format("child"))
    assert (notes(api, child), notes(api, box.id)) == (["a", "b", "child"], ["a", "b"])
    api.do("delete", child)

    (kept,) = box.do("rollback", snapshot_id=snapshot_id)["kept_volumes"]
    api.output(box.id, NOTES.format("c"))
    assert box.do("rollback", snapshot_id=snapshot_id, keep_volumes=True)["source"] == "boot"
    api.output(box.id, NOTES.format("d"))
    box.do("pause")
    box.do("delete")
    empty_layer_cache(stack, "ly*")
    assert committed_notes(api, "work") == ["a", "c", "d"]
    assert committed_notes(api, kept) == ["a", "b"]

    api.do("delete", reader)
    for path in (f"snapshots/{snapshot_id}", "volumes/work", f"volumes/{kept}"):
        succeeded(api.delete(f"/v1/{path}", params=WAIT))

    @eventually
    def is_collected():
        assert not any(volume_id in path.parts for path in stored_files(stack))

    is_collected()


def test_a_crash_loses_no_commit_and_a_delete_stores_what_the_vm_left(api, stack):
    new_volume(api, "crash")
    box = api.create(volumes=mount("crash"), on_worker_lost="restore")
    api.do("snapshots", box)
    api.output(box, NOTES.format("a"))
    commit(api, "crash")
    os.kill(*vmm_pids(stack)[box], signal.SIGKILL)
    wait_for(api, box, "sandbox.restored")
    assert notes(api, box) == ["a"]

    api.output(box, "echo b >> /data/notes; sync")
    api.run(box, "echo c > /proc/sysrq-trigger", user="root")
    wait_for(api, box, "sandbox.failed", 2)
    refused(api.begin_create(volumes=mount("crash")), 409, "wrong_state", box)
    api.do("delete", box)
    assert committed_notes(api, "crash") == ["a", "b"]


def test_the_command_line_keeps_a_workspace_between_runs(stack):
    stack.cli("volume", "create", "cache", "--size-mib", 32)
    stack.cli("run", "-v", "cache:/home/user/.cache", "-c", "echo kept > .cache/a")
    stack.cli("volume", "create", "larger", "--from", "cache", "--size-mib", 64)
    read = stack.cli("run", "-v", "larger:/c:ro", "-c", "cat /c/a; echo > /c/b", check=False)
    assert read.stdout == "kept\n" and "Read-only file system" in read.stderr
    assert stack.cli("volume", "commit", "cache").stdout == "1\n"
    assert "version 1 committed" in stack.cli("events", "--target", "cache").stdout
    assert "NAME:PATH" in stack.cli("create", "-v", "cache", check=False).stderr
    assert "32 MiB" in stack.cli("volume", "ls").stdout
    assert stack.cli("volume", "rm", "cache", "larger").stdout == "cache\nlarger\n"


@pytest.mark.soak_only
def test_a_writer_that_hung_through_its_suspend_is_deleted_only_after_a_wake(api, stack):
    new_volume(api, "hung")
    box = api.create(volumes=mount("hung"))
    api.output(box, NOTES.format("a"))
    with frozen(vmm_pids(stack)[box]):
        suspending = api.post(f"/v1/sandboxes/{box}/suspend")
        time.sleep(_FLUSH_TIMEOUT_S + 3)
    api.finish(suspending)
    refusal = api.delete(f"/v1/sandboxes/{box}", params=WAIT).json()
    assert "wake it first" in refusal["error"]["message"]
    api.do("wake", box)
    api.do("delete", box)
    assert committed_notes(api, "hung") == ["a"]


@pytest.mark.soak_only
def test_a_lost_writer_returns_only_if_no_other_has_taken_its_volume(servers):
    with running_stack(servers, worker_grace_s=12) as stack, Api(stack) as api:
        new_volume(api, "data")
        old = api.create(volumes=mount("data"))
        api.output(old, NOTES.format("a"))
        with frozen([stack.pid("worker")]):
            wait_for(api, old, "sandbox.failed")
        wait_for(api, old, "sandbox.recovered")
        # The VM stays frozen until the next heartbeat's reply.
        eventually(commit)(api, "data")

        api.output(old, NOTES.format("lost"))
        with frozen([stack.pid("worker")]):
            wait_for(api, old, "sandbox.failed", 2)
            creating = api.begin_create(volumes=mount("data"))
        new = api.finish(creating)["sandbox_id"]
        api.output(new, NOTES.format("b"))
        api.do("delete", new)
        assert committed_notes(api, "data") == ["a", "b"]
        refused(api.post(f"/v1/sandboxes/{old}/wake"), 409, "wrong_state", "another writer")
        api.do("delete", old)
        assert committed_notes(api, "data") == ["a", "b"]
