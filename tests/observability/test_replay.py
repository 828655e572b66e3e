"""State as of an event, usage, and what expires."""

import contextlib
import json
import time

import pytest

from sandlot import CursorExpiredError, NotFoundError, Sandbox
from tests.api_fixtures import WAIT, refused, succeeded
from tests.stack_fixtures import running_stack
from tests.stacks import eventually


def test_a_sandbox_is_shown_as_of_any_event(client, cli, api):
    before, box = client.event_cursor(), Sandbox.create(client=client, metadata={"step": "1"})
    box.pause()
    box.update(metadata={"step": "2"})
    box.delete()
    then = [box.info(as_of=each.id) for each in box.events(type="sandbox.*")]
    assert [(each.state, each.metadata["step"]) for each in then] == [
        *[("creating", "1")] * 2,
        *(("running", "1"), ("paused", "1"), ("paused", "2"), ("deleted", "2")),
    ]
    (pause,) = box.events(type="sandbox.paused")
    assert cli.json("inspect", box.id, "--as-of", pause.cursor)["state"] == "paused"
    with pytest.raises(NotFoundError, match="did not exist yet"):
        box.info(as_of=before)
    refused(api.get(f"/v1/sandboxes/{box.id}?as_of={box.id}-999"), 400, "invalid_request", "as_of")
    assert [each.kind for each in client.operations()] == ["delete", "pause", "create"]


def test_usage_has_what_the_host_measured_and_what_is_stored(stack, tenant, client, cli, api):
    with Sandbox.create(client=client) as box:
        box.run("python3 -c 'import time\nwhile time.process_time() < 1: pass'", check=True)
        box.run("head -c 8000000 /dev/urandom > noise", check=True)
        box.suspend()
        kept = box.snapshot("kept")

    @eventually
    def sampled():
        used = client.usage()
        assert used.cpu_seconds > 0.2
        return used

    used = sampled()
    assert used.sandboxes == 1 and used.vcpu_seconds > 1
    assert used.memory_gib_seconds == pytest.approx(used.vcpu_seconds / 2, abs=0.01)
    time.sleep(2)
    later = client.usage(since=used.until)
    stored_gib = later.storage_gib_seconds / (later.until - later.since).total_seconds()
    assert later.vcpu_seconds == 0 and 8e6 < stored_gib * 2**30 < 2 * kept.stored_bytes
    client.delete_snapshot(kept)
    assert cli.json("usage", "--since", client.usage().until.isoformat())["sandboxes"] == 0
    by_tenant = json.loads(stack.cli("admin", "usage", "--json").stdout)
    assert by_tenant[tenant.name]["vcpu_seconds"] == used.vcpu_seconds
    refused(api.get("/v1/usage?since=yesterday"), 400, "invalid_request", "2030-01-31")


def test_a_build_counts_as_a_vm_but_not_as_a_sandbox(client, api):
    since = client.usage().until
    recipe = {"image": "base", "ready": "head -c 8000000 /dev/urandom > noise"}
    succeeded(api.post("/v1/templates/counted/builds", json=recipe, params=WAIT))

    @eventually
    def sampled():
        used = client.usage(since=since)
        assert used.cpu_seconds > 0
        return used

    used = sampled()
    assert used.sandboxes == 0 and used.vcpu_seconds > 0 and used.memory_gib_seconds > 0
    time.sleep(1)
    later = client.usage(since=used.until)
    assert later.vcpu_seconds == 0 and later.storage_gib_seconds > 0


def test_a_cursor_from_before_what_has_expired_gets_a_clear_answer(stack):
    with running_stack(activity_retention_s=2) as brief, brief.client() as client:
        box = Sandbox.create(client=client)
        old = client.event_cursor()
        box.run("true")
        with contextlib.closing(box.events(follow=True, type="command.exited")) as exits:
            next(exits)
        box.pause()

        @eventually
        def has_expired():
            assert not list(box.events(type="command.*"))

        has_expired()
        for follow in (False, True):
            with pytest.raises(CursorExpiredError) as refusal:
                next(client.events(cursor=old, follow=follow))
        onwards = refusal.value.message.split()[-1]
        assert "sandbox.paused" in [each.type for each in client.events(cursor=onwards)]
        assert [each.type for each in client.events(cursor=old, type="sandbox.*")] == [
            "sandbox.paused"
        ]
        # One that began after the loss has missed nothing.
        first = client.event_page(limit=1)
        assert client.event_page(cursor=first.next_cursor).items
