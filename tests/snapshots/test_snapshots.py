"""Snapshots, forks and rollbacks."""

import time

import pytest

from sandlot_shared.protocol.wire import DEFAULT_DISK_MIB
from tests.api_fixtures import WAIT, Api, refused, succeeded
from tests.snapshots.workspace import Workspace, cached_layers, empty_layer_cache, stored_files
from tests.stacks import eventually
from tests.support import count

pytestmark = pytest.mark.soak


@eventually
def wait_until_all_is_freed(stack):
    assert not stored_files(stack) and not cached_layers(stack)


def test_one_snapshot_restores_again_and_again_and_outlives_its_sandbox(api, stack):
    box = Workspace(api)
    box.advance()
    snapshot_id = box.do("snapshots", name="ready")["snapshot_id"]
    refused(
        api.post(f"/v1/sandboxes/{box.id}/snapshots", json={"name": "ready"}), 409, "name_taken"
    )
    for _ in range(count(3, 50)):
        box.copy(box.id).advance()
        box.do("rollback", snapshot_id="ready")
    api.do("delete", box.id)
    (listed,) = api.get("/v1/snapshots").json()["items"]
    assert (listed["id"], listed["sandbox_id"]) == (snapshot_id, box.id)

    empty_layer_cache(stack)
    copy = box.copy(api.create(snapshot_id="ready"))
    succeeded(api.delete(f"/v1/snapshots/{snapshot_id}", params=WAIT))
    refused(api.begin_create(snapshot_id=snapshot_id), 404, "not_found")
    copy.advance()
    assert api.output(copy.id, "hostname") == copy.id


def test_a_snapshot_leaves_each_state_as_it_is_and_a_rollback_works_from_each(api):
    box = Workspace(api)
    for verb, state in (("pause", "paused"), ("suspend", "suspended")):
        box.advance()
        box.do(verb)
        snapshot_id = box.do("snapshots")["snapshot_id"]
        assert box.state == state
        box.do("wake")
        box.copy(box.id).advance()
        box.do(verb)
        box.do("rollback", snapshot_id=snapshot_id)
        assert box.state == "running"
    box.advance()


def test_a_snapshot_is_its_tenants_alone_and_keeps_its_size(api, stack):
    box = Workspace(api)
    snapshot_id = box.do("snapshots")["snapshot_id"]
    refused(api.begin_create(snapshot_id=snapshot_id, cpus=2), 400, "invalid_request", "cpus")
    refused(api.begin_create(memory=False), 400, "invalid_request", "memory")
    fork = api.post(f"/v1/sandboxes/{box.id}/fork", json={"count": 101})
    refused(fork, 400, "invalid_request", "count")
    with Api(stack, stack.new_tenant("other")) as other:
        assert other.get("/v1/snapshots").json()["items"] == []
        refused(other.begin_create(snapshot_id=snapshot_id), 404, "not_found")
        refused(other.delete(f"/v1/snapshots/{snapshot_id}"), 404, "not_found")


def test_forks_share_a_past_and_nothing_after_it(api):
    parent = Workspace(api, env={"A": "parent", "B": "parent"}, timeout_s=900)
    parent.advance()
    result = parent.do("fork", count=count(3, 100), env={"B": "child"})
    assert result["errors"] == []
    children = [parent.copy(child) for child in result["sandbox_ids"]]
    probe = "hostname; cat /etc/machine-id; head -c 16 /dev/urandom | base64"
    facts = [fact for box in (parent, *children) for fact in api.output(box.id, probe).split()]
    assert len(set(facts)) == len(facts) == 3 * (len(children) + 1)
    for box in (*children, parent):
        box.advance()
    assert api.output(children[0].id, "echo $A $B") == "parent child"
    info = api.info(children[0].id)
    assert (info["parent_id"], info["timeout_s"]) == (parent.id, 900)

    parent.do("suspend")
    parent.copy(*parent.do("fork")["sandbox_ids"]).advance()
    assert parent.state == "suspended"


def test_snapshots_during_heavy_output_leave_parent_and_child_answering(api):
    box = Workspace(api)
    path = f"/v1/sandboxes/{box.id}/commands"
    with api.events("POST", path, json={"shell": "yes"}) as stream:
        command_id = next(stream)[2]["id"]
        for _ in range(count(4, 50)):
            for _ in range(20):
                assert next(stream)[0] in ("stdout", "gap")
            snapshot_id = box.do("snapshots")["snapshot_id"]
    child = box.copy(api.create(snapshot_id=snapshot_id))
    for each in (box, child):
        each.advance()
        command = f"/v1/sandboxes/{each.id}/commands/{command_id}"
        api.post(f"{command}/signal").raise_for_status()
        assert api.get(command, params=WAIT).json()["outcome"] == "signaled"


def test_storage_stays_bounded_and_forks_outlive_their_parent(api, stack):
    wait_until_all_is_freed(stack)
    parent, written = Workspace(api), []
    for _ in range(count(6, 50)):
        api.output(parent.id, "dd if=/dev/urandom of=/dev/shm/a bs=1M count=8 conv=notrunc")
        written.append(parent.do("suspend")["stored_bytes"])

    @eventually
    def bounded():
        assert sum(stored_files(stack).values()) < 3 * max(written)

    bounded()
    parent.advance()
    child = parent.copy(*parent.do("fork")["sandbox_ids"])
    child.do("suspend")
    api.do("delete", parent.id)

    @eventually
    def only_the_childs_manifest_is_left():
        assert sum("manifest" in path.name for path in stored_files(stack)) == 1

    only_the_childs_manifest_is_left()
    empty_layer_cache(stack)
    child.advance()
    api.do("delete", child.id)
    wait_until_all_is_freed(stack)


def test_nothing_is_collected_within_the_grace_period(start_stack):
    stack = start_stack(collect_after_s=3600)
    with Api(stack) as api:
        Workspace(api).do("suspend")
        before = stored_files(stack)

    @eventually
    def layer_cache_is_cleared():
        assert not cached_layers(stack)

    layer_cache_is_cleared()
    time.sleep(5)
    assert stored_files(stack) == before != {}
    stack.down()


def test_a_delete_of_the_parent_during_its_fork_deletes_the_children(stack):
    key = stack.new_tenant("forker")
    # Room for the parent's disk and one child's, so that the fork cannot end.
    stack.cli("admin", "tenant", "quota", "forker", "--disk-mib", 2 * DEFAULT_DISK_MIB)
    with Api(stack, key) as api:
        parent = api.create()
        fork = api.post(f"/v1/sandboxes/{parent}/fork", json={"count": 2, "queue_timeout_s": 600})

        @eventually
        def wait_for_states(*expected):
            listed = api.get("/v1/sandboxes").json()["items"]
            assert sorted(each["state"] for each in listed) == list(expected)

        wait_for_states("creating", "running", "running")
        api.do("delete", parent)
        assert api.finish(fork)["state"] == "canceled"
        wait_for_states()
    wait_until_all_is_freed(stack)
