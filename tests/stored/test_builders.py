"""The migration of builds and copies that were hidden sandboxes.

Each test names the fixture's sandboxes and operations by the labels in its `facts/ids.json`.
"""

import asyncpg
import pytest

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.id_kinds import Kind, sibling_id, template_id_of
from sandlot_shared.domain.sandbox.orders import order_for
from sandlot_shared.domain.snapshot.commands import Delete
from sandlot_shared.protocol.subscriptions import Filter, Place
from sandlot_shared.store.log import history, idempotency
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import operations, sandboxes, snapshots, templates
from tests.store.samples import CAPACITY
from tests.stored.reading import BUILDERS, REGION, losses, plain, recorded, rows_of

IDS = recorded(BUILDERS, "ids")
ACME = IDS["acme"]
APP = template_id_of(REGION, ACME, "app")
OLD_SANDBOXES = {row["id"]: row["document"] for row in rows_of(BUILDERS, "sandboxes")}
OLD_OPERATIONS = {row["id"]: row["document"] for row in rows_of(BUILDERS, "operations")}
INTERRUPTED = ("storing", "waiting", "copying", "capturing", "behind", "queued")


@pytest.fixture
def stored():
    return BUILDERS


def snapshot_of(label):
    return sibling_id(Kind.SNAPSHOT, IDS[label])


async def column(store, query, *values):
    return {row[0] for row in await store.pool.fetch(query, *values)}


@pytest.mark.parametrize("tenant", ["acme", "other"])
async def test_templates_and_snapshots_read_as_they_did(store, tenant):
    expected = recorded(BUILDERS, "tenants")[tenant]
    for each in expected["snapshots"]:
        if each["id"] == snapshot_of("copied"):
            each["sandbox_id"] = None
    anything = {"limit": 100, "before": None, "sandbox_id": None, "name": None}
    taken = await snapshots.search(store, IDS[tenant], **anything, with_versions=True)
    found = {
        "templates": await templates.describe(store, IDS[tenant], limit=100),
        "snapshots": await snapshots.search(store, IDS[tenant], **anything),
        "taken": [each.id for each in taken],
    }
    assert losses(expected, plain(found)) == []
    assert await templates.pools(store, {}) == recorded(BUILDERS, "pools")


async def test_a_version_keeps_its_commands_and_its_sandbox(store):
    built, captured = [
        (await templates.resolve(store, ACME, f"app:{snapshot_of(label)}")).snapshot
        for label in ("slow", "captured")
    ]
    assert (built.start, built.ready, built.sandbox_id) == ("serve", "true", None)
    assert (captured.start, captured.sandbox_id) == (None, IDS["source"])


async def test_tags_fall_back_in_their_old_order(store):
    async def delete(label):
        command = Delete(sibling_id(Kind.OPERATION, IDS[f"{label} builder"]))
        await append(store, snapshots.SNAPSHOTS, snapshot_of(label), command)

    async def meant_by(tag):
        return (await templates.resolve(store, ACME, f"app:{tag}")).id

    assert await meant_by("latest") == await meant_by("stable") == snapshot_of("quick")
    await delete("quick")
    assert await meant_by("latest") == snapshot_of("slow")
    assert await meant_by("stable") == snapshot_of("captured")
    with pytest.raises(RequestError, match="there is no template app:old"):
        await meant_by("old")


@pytest.mark.parametrize(
    ("label", "kind", "target_id"),
    [
        *((label, "build", APP) for label in ("slow", "quick", "deleted", "captured")),
        *((e, "build", template_id_of(REGION, ACME, "broken")) for e in ("failed", "canceled")),
        *((e, "delete_snapshot", snapshot_of("deleted")) for e in ("delete", "delete again")),
        ("copied", "copy", snapshot_of("copied")),
    ],
)
async def test_an_operation_keeps_its_id_and_outcome(store, label, kind, target_id):
    moved = {"kind": kind, "target_id": target_id, "sandbox_id": None}
    found = await operations.load(store, ACME, IDS[label])
    assert plain(found) == OLD_OPERATIONS[IDS[label]] | moved
    listed = await operations.search(store, ACME, limit=100, kinds=[kind], target_id=target_id)
    assert [each for _, each in listed].count(found) == 1


async def test_what_cannot_go_on_fails_and_subscribers_hear_of_it_once(store):
    for label in INTERRUPTED:
        operation = await operations.load(store, ACME, IDS[label])
        assert (label, operation.state) == (label, "failed")
        assert operation.error.message.endswith(f"this {operation.kind}; run it again")
    end = Place(rows_of(BUILDERS, "cell")[0]["numbered_position"])
    news = (await history.scan(store, ACME, after=end, limit=100)).events
    assert sorted(e.operation_id for e in news) == sorted(IDS[label] for label in INTERRUPTED)


async def test_a_sandbox_whose_build_was_running_gets_a_higher_order(store):
    sandbox = await sandboxes.load(store, IDS["busy"])
    order = order_for(sandbox)
    assert (sandbox.state, sandbox.operations, order.capture) == ("running", (), None)
    assert order.version > OLD_SANDBOXES[sandbox.id]["goal_version"]


async def test_a_plain_snapshot_carries_on_under_the_same_order(store):
    sandbox = await sandboxes.load(store, IDS["queuing"])
    assert [each.id for each in sandbox.operations] == [IDS["snapshot"]]
    assert order_for(sandbox).version == OLD_SANDBOXES[sandbox.id]["goal_version"]
    assert await column(store, "SELECT id FROM snapshots WHERE name = 'coming'") == {
        snapshot_of("snapshot")
    }


async def test_a_rollback_to_an_own_snapshot_keeps_the_guests_identity(store):
    order = order_for(await sandboxes.load(store, IDS["rolling"]))
    assert (order.operation_id, order.start.new_identity) == (IDS["rollback"], False)


@pytest.mark.parametrize("label", ["source", "rolling", "restoring", "restored"])
async def test_a_sandbox_is_as_it_was(store, label):
    """The last two had a capture reach the store after their VMs had ended."""
    old = OLD_SANDBOXES[IDS[label]]
    expected = {key: value for key, value in old.items() if key != "snapshots"}
    expected["spec"] = {key: value for key, value in old["spec"].items() if key != "is_builder"}
    assert losses(expected, plain(await sandboxes.load(store, IDS[label]))) == []


async def test_builders_leave_nothing_behind(store):
    real = {key for key, old in OLD_SANDBOXES.items() if not old["spec"]["is_builder"]}
    assert await column(store, "SELECT id FROM sandboxes") == real
    assert await column(store, "SELECT target_id FROM queue") == {IDS["restoring"]}
    assert await column(store, "SELECT sandbox_id FROM sandbox_env") == set()
    running = sum(OLD_SANDBOXES[each]["state"] == "running" for each in real)
    assert await column(store, f"SELECT slots FROM {CAPACITY} WHERE slots > 0") == {running}
    listed = await operations.search(store, ACME, limit=100, kinds=["create", "delete"])
    assert {each.target_id for _, each in listed} == real


async def test_stored_layers_stay_in_use_and_unfinished_ones_are_released(store):
    old = {row["layer_id"]: row["stored"] for row in rows_of(BUILDERS, "layer_uses")}
    kept = {layer_id for layer_id, is_stored in old.items() if is_stored}
    kept.add(sibling_id(Kind.LAYER, IDS["snapshot"]))
    assert await column(store, "SELECT layer_id FROM layer_uses") == kept
    released = await column(store, "SELECT layer_id FROM released_layers WHERE NOT stored")
    assert released == old.keys() - kept and len(released) == 3


async def test_a_builds_log_is_found_by_its_operation(store):
    wanted = Filter(operation_id=IDS["slow"], types=("build.output",))
    (line,) = (await history.scan(store, ACME, wanted, limit=10)).events
    assert history.decoded(line).event.text == "Step 1\n"


async def test_idempotency_keys_name_the_same_operations(store):
    async def named_by(key, fingerprint="f"):
        claim = idempotency.Claim(ACME, key, fingerprint)
        return await idempotency.earlier_operation_id(store, claim)

    assert [await named_by(key) for key in ("slow", "delete")] == [IDS["slow"], IDS["delete"]]
    assert await named_by("copied", "as this release computes it") == IDS["copied"]
    assert await named_by("builder's delete") is None
    with pytest.raises(RequestError, match="a different request"):
        await named_by("slow", "another")


async def test_the_earlier_release_can_no_longer_record_an_operation(store):
    document = OLD_OPERATIONS[IDS["slow"]]
    with pytest.raises(asyncpg.CheckViolationError, match="stop_the_earlier_release"):
        await store.pool.execute("INSERT INTO operations VALUES ('op', $1, $2)", ACME, document)
