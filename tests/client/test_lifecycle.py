import pickle
import socket
from contextlib import closing

import pytest

import sandlot


def test_create_is_one_request_and_the_block_deletes(sdk, client, link, label):
    with sdk.Sandbox.create(client=client, metadata=label, env={"WHO": "me"}) as box:
        assert len(link.requests) == 1
        assert box.source in ("warm_pool", "base_snapshot", "boot")
        assert box.run("echo $WHO").stdout == "me\n"
        assert box.info().state == "running"
    assert box.info().state == "deleted"
    assert box.delete().state == "succeeded"
    assert link.connections == 1


def test_the_block_deletes_after_an_error_too(sdk, client, label):
    with pytest.raises(ZeroDivisionError), sdk.Sandbox.create(client=client, metadata=label) as box:
        raise ZeroDivisionError
    assert box.info().state == "deleted"


def test_pause_and_wake_with_and_without_waiting(sdk, client, label):
    box = sdk.Sandbox.create(client=client, metadata=label, wait=False)
    assert client.wait(box.creation).state == "succeeded"
    assert box.pause().kind == "pause"
    assert box.info().state == "paused"
    with pytest.raises(sandlot.ConflictError) as refusal:
        box.run("true")
    assert (refusal.value.code, refusal.value.status) == ("wrong_state", 409)

    waking = box.wake(wait=False)
    assert client.wait(waking.id).finished_at is not None
    assert client.operation(waking.id).state == "succeeded"
    assert box.run("true").ok


def test_find_update_and_delete_by_metadata(sdk, client, label):
    name = f"n-{label['test']}"
    first = sdk.Sandbox.create(client=client, metadata=label, name=name, wait=False)
    second = sdk.Sandbox.create(client=client, metadata=label, wait=False)

    def listed(**filters):
        return [info.id for info in sdk.Sandbox.list(client=client, **filters)]

    assert sdk.Sandbox.get(name, client=client).id == first.id
    assert sdk.Sandbox.get(second.id[:14], client=client).id == second.id
    assert listed(metadata=label) == [second.id, first.id]
    assert listed(metadata=label, limit=1) == [second.id]
    assert listed(name=name) == [first.id]
    with pytest.raises(sandlot.ConflictError, match=name):
        sdk.Sandbox.create(client=client, name=name)
    assert listed(name=name) == [first.id]

    odd = {**label, "note": "a=b & ü"}
    assert first.update(metadata=odd).metadata == odd
    assert listed(metadata=odd) == [first.id]

    deleted = client.delete_sandboxes(metadata=label)
    assert {operation.sandbox_id for operation in deleted} == {first.id, second.id}
    assert listed(metadata=label) == []
    assert len(listed(metadata=label, state=["deleted", "paused"], include_deleted=True)) == 2


@pytest.fixture(scope="module")
def full_stack(start_stack):
    stack = start_stack(worker_slots=2)
    with stack.client() as client:
        for name in ("parent", "filler"):
            sandlot.Sandbox.create(client=client, name=name)
    return stack


def test_a_failed_create_raises_with_its_cause_and_leaves_nothing(sdk, full_stack):
    with sdk.Client(full_stack.url, full_stack.api_key) as client:
        with pytest.raises(sandlot.OperationFailedError) as failure:
            sdk.Sandbox.create(client=client, queue_timeout_s=0)
        assert (failure.value.code, failure.value.fault) == ("no_capacity", "platform")
        assert [info.state for info in client.sandboxes()] == ["running"] * 2

        queued = sdk.Sandbox.create(client=client, wait=False)
        assert client.operation(queued.creation.id, wait_s=0.1).finished_at is None
        queued.delete()
        with pytest.raises(sandlot.OperationFailedError, match="canceled"):
            client.wait(queued.creation)


def test_a_fork_that_partly_fails_hands_over_every_child(sdk, full_stack):
    with sdk.Client(full_stack.url, full_stack.api_key) as client:
        sdk.Sandbox.get("filler", client=client).delete()
        parent = sdk.Sandbox.get("parent", client=client)
        with pytest.raises(sandlot.ForkFailedError, match="1 of 2") as failure:
            parent.fork(2, queue_timeout_s=0, metadata={"role": "child"})
        (running,), (failed,) = failure.value.sandboxes, failure.value.errors
        assert type(running) is type(getattr(parent, "_target", parent))
        assert (failed.code, failed.fault) == ("no_capacity", "platform")
        children = client.sandboxes(metadata={"role": "child"})
        assert {each.id: each.state for each in children} == {
            running.id: "running",
            failed.sandbox_id: "failed",
        }
        assert pickle.loads(pickle.dumps(failure.value)).sandbox_ids == [running.id]
        client.delete_sandboxes(metadata={"role": "child"})
        sdk.Sandbox.create(client=client, name="filler")


def test_refusals_have_their_own_classes(sdk, client, stack):
    with pytest.raises(sandlot.InvalidRequestError, match="cpus"):
        sdk.Sandbox.create(client=client, cpus=0)
    for reference in ("no-such-sandbox", "", "..", "a/b"):
        with pytest.raises(sandlot.NotFoundError):
            sdk.Sandbox.get(reference, client=client)
    with sdk.Client(stack.url, "wrong") as stranger, pytest.raises(sandlot.AuthenticationError):
        stranger.sandboxes()


def test_a_mistyped_or_empty_filter_is_never_sent(sdk, client, link):
    with pytest.raises(TypeError, match="metdata"):
        sdk.Sandbox.list(client=client, metdata={"a": "b"})
    with pytest.raises(sandlot.InvalidRequestError):
        client.delete_sandboxes(metadata={})
    assert link.requests == []


def test_the_default_client_reads_the_environment_and_skips_proxies(sdk, stack, monkeypatch, label):
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        for name in ("HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("SANDLOT_URL", stack.url)
        monkeypatch.setenv("SANDLOT_API_KEY", stack.api_key)
        assert sdk.Sandbox.list(metadata=label) == []


def test_events_as_pages_and_followed_across_a_cut(sdk, client, link, label):
    box = sdk.Sandbox.create(client=client, metadata=label)
    box.pause()
    cut = link.plan("GET /v1/events", cut_reply_at=1200)
    followed = []
    with closing(box.events(follow=True)) as live:
        for event in live:
            followed.append(event)
            if event.type == "sandbox.paused":
                box.delete()
            if event.type == "sandbox.deleted":
                break
    assert cut.struck.is_set()

    assert list(box.events())[: len(followed)] == followed
    page = client.event_page(sandbox_id=box.id, limit=2)
    assert page.items == followed[:2]
    assert next(box.events(cursor=page.next_cursor)) == followed[2]
    assert [event.subject for event in box.events(type="sandbox.paused")] == [box.id]
