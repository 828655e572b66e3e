"""Suspend, wake, snapshots, fork and timers. /dev/shm is memory, and the home folder is disk."""

import threading

import pytest

import sandlot
from sandlot._http import session
from tests.support import soak_only

# The blocking SDK drives the other's coroutines, so it runs the code of both.
blocking_will_do = pytest.mark.parametrize("sdk", ["blocking", soak_only("asyncio")], indirect=True)


def remember(box, word):
    box.run(f"echo {word} | tee /dev/shm/note > note", check=True)


def recall(box):
    """What memory holds, then what the disk does."""
    return box.run("cat /dev/shm/note || echo nothing; cat note").stdout.split()


@blocking_will_do
def test_suspend_and_the_three_ways_to_wake(sdk, client, label):
    box = sdk.Sandbox.create(client=client, metadata=label, auto_wake=False)
    remember(box, "kept")
    waiter = box.start("until [ -e go ]; do sleep 0.1; done; echo on", keep_awake=True)
    assert box.suspend().result["stored_bytes"] > 0
    assert box.info().state == "suspended"
    with pytest.raises(sandlot.ConflictError, match="wake"):
        box.run("true")
    box.wake()
    box.files.write("go", "")
    assert waiter.wait().stdout == "on\n"

    box.update(auto_wake=True)
    box.run("sync")
    client.wait(box.suspend(wait=False))
    assert recall(box) == ["kept", "kept"]

    box.suspend()
    assert box.wake(memory=False).result["source"] == "boot"
    assert recall(box) == ["nothing", "kept"]


@blocking_will_do
def test_a_snapshot_from_taking_to_deleting(sdk, client, label):
    name = f"s-{label['test']}"
    box = sdk.Sandbox.create(client=client, metadata=label)
    remember(box, "before")
    named = box.snapshot(name)
    remember(box, "after")
    brief = box.snapshot(ttl_s=3600)
    assert (named.name, named.sandbox_id, named.expires_at) == (name, box.id, None)
    assert brief.expires_at > brief.created_at
    assert box.snapshots() == [brief, named]
    assert client.snapshots(name=name) == [client.snapshot(name)] == [named]

    box.rollback(named)
    assert recall(box) == ["before", "before"]
    copy = sdk.Sandbox.create(client=client, metadata=label, snapshot_id=brief.id)
    assert (copy.source, recall(copy)) == ("snapshot", ["after", "after"])

    for snapshot in (name, brief):
        assert client.delete_snapshot(snapshot).state == "succeeded"
    assert box.snapshots() == []
    with pytest.raises(sandlot.NotFoundError):
        box.rollback(name)


def test_forks_share_a_past_and_are_made_once(sdk, client, link, label):
    parent = sdk.Sandbox.create(client=client, metadata=label)
    remember(parent, "shared")
    lost = link.plan("POST .*/fork", cut_reply_at=0)
    first, second = parent.fork(2, env={"ROLE": "child"}, idle_timeout_s=None)
    assert lost.struck.is_set()
    assert len(client.sandboxes(metadata=label)) == 3
    remember(first, "$ROLE")
    assert (recall(first), recall(second)) == (["child"] * 2, ["shared"] * 2)
    assert (second.info().parent_id, second.info().idle_timeout_s) == (parent.id, None)


def test_none_turns_a_timer_off_and_the_rest_stay(sdk, client, label):
    box = sdk.Sandbox.create(
        client=client, metadata=label, idle_timeout_s=None, timeout_s=900, wait=False
    )
    assert (box.info().idle_timeout_s, box.info().timeout_s) == (None, 900)
    info = box.update(idle_timeout_s=600, on_idle="delete")
    assert (info.idle_timeout_s, info.on_idle, info.timeout_s) == (600, "delete", 900)
    info = box.update(timeout_s=None)
    assert (info.idle_timeout_s, info.timeout_s, info.metadata) == (600, None, label)
    with pytest.raises(TypeError, match="timeout"):
        box.update(timeout=5)


def test_progress_is_reported_until_the_end(box, link):
    seen = []
    quick = box.wake(on_progress=seen.append)
    assert seen == []
    link.plan_transfer("POST", quick, 1, 3)
    assert box.wake(on_progress=seen.append).state == "succeeded"
    assert [(each.done_bytes, each.total_bytes) for each in seen] == [(1, 3)]


def test_a_call_that_may_wake_outwaits_the_usual_silence(sdk, stack, link, shared_id, monkeypatch):
    with sdk.Client(link.url, stack.api_key, retry_s=0) as client:
        box = sdk.Sandbox.get(shared_id, client=client)
        monkeypatch.setattr(session, "_SILENCE_TIMEOUT_S", 0.2)
        link.plan("GET", hold_reply=True)
        with pytest.raises(sandlot.ConnectionFailedError, match=r"[Tt]imeout|timed out"):
            box.info()

        link.plan("GET", hold_reply=True)
        threading.Timer(1, link.close).start()
        with pytest.raises(sandlot.ConnectionFailedError, match="disconnected"):
            box.files.read("/etc/passwd")
