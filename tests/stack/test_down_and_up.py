"""`sandlot down` then `sandlot up` gives every sandbox back, or `down` refuses."""

import json
import os
import signal

import httpx
import pytest

from sandlot import Client, Sandbox
from tests.stack.test_foreground import up_until
from tests.stack.test_private_stack import kill_supervisor
from tests.stacks import footprint


@pytest.fixture(scope="module")
def own(start_stack):
    return start_stack(worker_slots=2, from_nothing=True)


@pytest.fixture
def box(own):
    with own.client() as client, Sandbox.create(client=client) as box:
        yield remembering(box)


def remembering(box):
    box.run("echo disk > note; sync; echo memory > /dev/shm/note", check=True)
    return box


def recall(box):
    return box.run("cat note /dev/shm/note").stdout.split()


def test_every_tenant_gets_its_sandboxes_back(own, box):
    own.cli("admin", "tenant", "create", "other")
    key = own.cli("admin", "key", "create", "other").stdout.strip()
    with Client(own.url, key) as other, remembering(Sandbox.create(client=other)) as paused:
        paused.pause()
        # It takes the first slot that a suspend frees.
        with Sandbox.create(client=other, wait=False, queue_timeout_s=600) as queued:
            assert "Suspending" in own.down().stderr

            own.environ |= {"SANDLOT_LISTEN": own.url.removeprefix("http://")}
            own.environ |= {"SANDLOT_POOL_SIZE": "0"}
            with up_until(own, "Ctrl-C") as up:
                assert [each.info().state for each in (box, paused, queued)] == ["suspended"] * 3
                assert recall(box) == ["disk", "memory"]
                box.files.write("/dev/shm/note", "foreground")
                up.terminate()
            assert up.returncode == 0
            assert not footprint(own.data_dir)

            own.up()
            assert recall(box) == ["disk", "foreground"]
            assert recall(paused) == ["disk", "memory"]


def test_a_failed_suspend_leaves_the_stack_running(own, box):
    store, aside = own.data_dir / "snapshots", own.data_dir / "snapshots-aside"
    store.rename(aside)
    store.touch()
    try:
        refused = own.cli("down", check=False)
    finally:
        store.unlink()
        aside.rename(store)
    assert refused.returncode == 1
    assert f"cannot suspend {box.id}" in refused.stderr
    assert "(store_" in refused.stderr
    own.wait_until_ready()
    assert box.info().state == "running"
    assert recall(box) == ["disk", "memory"]


def test_a_broken_stack_stops_only_by_force_and_keeps_the_disks(own, box):
    kill_supervisor(own)
    os.kill(own.pid("scheduler"), signal.SIGKILL)
    refused = own.cli("down", check=False)
    assert refused.returncode == 1
    assert f"cannot suspend {box.id}: scheduler is not running" in refused.stderr
    assert recall(box) == ["disk", "memory"]

    assert "--no-memory" in own.down(force=True).stderr
    own.up()
    box.wake(memory=False)
    assert recall(box) == ["disk"]


def start_build(stack, name, step):
    """By HTTP, since the SDK would wait. Returns the operation's id once the step runs."""
    answer = httpx.post(
        f"{stack.url}/v1/templates/{name}/builds",
        json={"image": "base", "start": "echo started-$((1 + 1))", "ready": step},
        headers={"Authorization": f"Bearer {stack.api_key}"},
        trust_env=False,
    )
    build_id = answer.raise_for_status().json()["id"]
    with stack.client() as client:
        wait_for_step(client, build_id)
    return build_id


def wait_for_step(client, build_id, times=1):
    for event in client.events(follow=True, operation_id=build_id):
        assert event.type != "operation.failed", event
        times -= event.data.get("text", "").count("started-2")
        if not times:
            return


def test_a_drain_and_down_wait_for_builds_unless_forced(own):
    (worker,) = json.loads(own.cli("admin", "workers", "--json").stdout)
    drained = start_build(own, "drained", "sleep 5")
    assert "Waiting for the builds of drained" in own.cli("admin", "drain", worker["id"]).stderr
    with own.client() as client:
        assert client.operation(drained).state == "succeeded"
    own.cli("admin", "drain", worker["id"], "--undo")

    awaited = start_build(own, "awaited", "sleep 10")
    assert "Waiting for the builds of awaited" in own.down().stderr
    own.up()
    endless = start_build(own, "endless", "sleep 600")
    own.down(force=True)
    own.up()
    with own.client() as client:
        assert client.operation(awaited).state == "succeeded"
        wait_for_step(client, endless, times=2)
        assert client.cancel(endless).state == "canceled"
