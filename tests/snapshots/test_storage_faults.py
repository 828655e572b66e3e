"""When storage fails, the operation says how, and the sandbox stays as it was."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.api_fixtures import Api, refused
from tests.chaos.hosts import frozen
from tests.snapshots.workspace import Workspace, empty_layer_cache, stored_files
from tests.stack_fixtures import running_stack
from tests.stacks import eventually


def fails_with(operation, code):
    assert (operation["state"], (operation["error"] or {}).get("code")) == ("failed", code), (
        operation
    )


@contextmanager
def damaged(stack, box):
    files = [path for path in stored_files(stack) if box.id in path.parts]
    originals = {path: path.read_bytes() for path in files if "manifest" not in path.name}
    assert originals
    for path, content in originals.items():
        path.write_bytes(content[:-9] + bytes(byte ^ 0xFF for byte in content[-9:]))
    yield
    for path, content in originals.items():
        path.write_bytes(content)


@contextmanager
def filled(folder):
    ballast = folder / "ballast"

    @eventually
    def fill():
        """btrfs allocates nothing if others have taken some of the room since it was measured."""
        size = shutil.disk_usage(folder).free + ballast.stat().st_blocks * 512 - 2**18
        subprocess.run(["fallocate", "-l", str(size), ballast], check=False)
        assert shutil.disk_usage(folder).free < 2**22

    ballast.touch()
    try:
        fill()
        yield
    finally:
        ballast.unlink()


def test_a_damaged_snapshot_is_refused_and_the_present_state_stays(api, stack):
    box = Workspace(api)
    snapshot_id = box.do("snapshots")["snapshot_id"]
    box.advance()
    with damaged(stack, box):
        empty_layer_cache(stack, "ly*")
        fails_with(box.attempt("rollback", snapshot_id=snapshot_id), "snapshot_damaged")
        box.advance()
        fails_with(api.finish(api.begin_create(snapshot_id=snapshot_id)), "snapshot_damaged")

    box.do("suspend")
    with damaged(stack, box):
        empty_layer_cache(stack, "ly*")
        fails_with(box.attempt("wake"), "snapshot_damaged")
        answer = api.post(f"/v1/sandboxes/{box.id}/commands", json={"shell": "true"})
        refused(answer, 409, "wrong_state", "snapshot_damaged")
        assert box.state == "suspended"
    box.advance()


def test_a_silent_snapshotter_fails_the_suspend_and_held_calls_go_on(api, stack):
    box = Workspace(api)
    with frozen([stack.pid("snapshotter")]):
        suspend = api.post(f"/v1/sandboxes/{box.id}/suspend")
        with api.events("GET", f"/v1/events?sandbox_id={box.id}&type=sandbox.captured") as stream:
            next(stream)
        box.advance()
        fails_with(api.finish(suspend), "timed_out")


@pytest.fixture
def small_store(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600m", "store", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_a_full_store_or_disk_fails_the_suspend_and_the_next_command_runs(servers, small_store):
    settings = {"store_url": small_store, "volume_gib": 5}
    with running_stack(servers, from_nothing=True, **settings) as stack, Api(stack) as api:
        box = Workspace(api)
        box.do("snapshots")
        volume = stack.data_dir / "worker" / "volume"
        for folder, code in ((small_store, "store_full"), (volume, "host_disk_full")):
            api.output(box.id, "head -c 4M /dev/urandom > /dev/shm/a")
            with filled(folder):
                fails_with(box.attempt("suspend"), code)
                assert box.state == "running"
                box.advance()

        @eventually
        def has_room_again():
            box.do("suspend")

        has_room_again()
        box.advance()


def test_s3_holds_suspended_sandboxes_and_its_outage_loses_none(servers, s3, monkeypatch):
    bucket = s3.new_bucket()
    store_url = bucket.pop("SANDLOT_STORE_URL")
    for name, value in bucket.items():
        monkeypatch.setenv(name, value)
    with running_stack(servers, store_url=store_url) as stack, Api(stack) as api:
        awake, asleep = Workspace(api), Workspace(api)
        asleep.advance()
        asleep.do("suspend")
        assert not stored_files(stack)
        empty_layer_cache(stack)
        s3.stop()
        try:
            doomed = [
                api.post(f"/v1/sandboxes/{awake.id}/suspend"),
                api.post(f"/v1/sandboxes/{asleep.id}/wake"),
            ]
            for answer in doomed:
                fails_with(api.finish(answer), "store_unreachable")
            assert (awake.state, asleep.state) == ("running", "suspended")
            eventually(lambda: refused(api.get("/readyz"), 503, "unavailable", "object store"))()
            assert api.get("/readyz?of=services").is_success
            awake.advance()
        finally:
            s3.start()
        stack.wait_until_ready()
        asleep.advance()
