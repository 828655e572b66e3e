"""Moves and replicas between real apis and schedulers. The workers are simulated."""

import asyncio
import json
from contextlib import suppress
from itertools import pairwise

import httpx
import pytest

from sandlot import AsyncClient, AsyncSandbox
from sandlot_cli.admin import regions as admin_commands
from sandlot_cli.admin.client import AdminClient
from sandlot_shared.domain.events import CommandExited, CommandStarted
from sandlot_shared.domain.placement import Quota
from sandlot_shared.protocol.messages import ActivityEvent
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import links, quotas
from sandlot_shared.store.log import activity, retention
from sandlot_shared.store.projections import sandboxes, writes
from sandlot_shared.store.state import backups, commands, variables
from tests.api_fixtures import refused
from tests.bus.conftest import until
from tests.regions.cells.harness import running_cells
from tests.support import DIRECT

WAIT = {"wait": 100}


async def operate(http, path, key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    answer = await http.post(f"/v1{path}", params=WAIT, json=body, headers=headers)
    assert answer.status_code == 200 and answer.json()["state"] == "succeeded", answer.text
    return answer.json()


async def create(http, **body):
    return (await operate(http, "/sandboxes", **body))["target_id"]


async def get(http, path, **query):
    answer = await http.get(f"/v1{path}", params=query)
    assert answer.status_code == 200, answer.text
    return answer.json()


async def paged(http, path, **query):
    items = []
    while True:
        page = await get(http, path, **query)
        items += page["items"]
        if not page["next_cursor"]:
            return items
        query["cursor"] = page["next_cursor"]


async def until_info(http, box, is_so):
    async def found():
        with suppress(httpx.TransportError):
            answer = await http.get(f"/v1/sandboxes/{box}")
            return answer.is_success and is_so(answer.json()) and answer.json()

    return await until(found)


async def owners(cells, box):
    states = {cell.name: await sandboxes.SANDBOXES.load(cell.store, box) for cell in cells}
    return [name for name, state in states.items() if state and not state.departure]


def admin_of(cell):
    key = keys.first_operator_key(cell.encryption_key, cell.name)
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.AsyncClient(base_url=cell.url, headers=headers, timeout=120, **DIRECT)


async def follow(http, into, **query):
    headers = {"Accept": "text/event-stream"}
    async with http.stream("GET", "/v1/events", params=query, headers=headers) as answer:
        async for line in answer.aiter_lines():
            if line.startswith("data: "):
                into.append(json.loads(line.removeprefix("data: ")))


async def test_a_sandbox_moves_there_and_back_with_all_that_it_has(cells, tenant):
    eu, us = cells
    await operate(tenant.eu, "/volumes", name="work", size_mib=64)
    box = await create(
        tenant.eu,
        name="dev",
        env={"TOKEN": "hush"},
        metadata={"ü": "1"},
        timeout_s=9000,
        network={"allow": ["example.com"]},
        volumes=[{"name": "work", "path": "/work"}],
    )
    path, live = f"/sandboxes/{box}", []
    following = asyncio.create_task(follow(tenant.eu, live, sandbox_id="dev"))
    snapshot = await operate(tenant.eu, f"{path}/snapshots", key="once")
    link = (await tenant.eu.post(f"/v1{path}/ports/80/links")).json()
    before, at = await get(tenant.eu, path), (await sandboxes.load(eu.store, box)).created_at
    ran = CommandStarted("cm1", "ls"), CommandExited("cm1", "exited", 3)
    await activity.append(eu.store, "w", [ActivityEvent(e.type, box, at, e) for e in ran])

    move = await operate(tenant.eu, f"{path}/move", key="go", region="us")
    after = await get(tenant.eu, path)
    assert {name for name in before if before[name] != after[name]} == {
        *("region", "timeout_at", "volumes")
    }
    assert after["region"] == "us" and await owners(cells, box) == ["us"]
    assert await variables.load_env(us.store, us.encryption_key, box) == {"TOKEN": "hush"}
    assert await variables.load_env(eu.store, eu.encryption_key, box) == {}
    assert (await commands.find(us.store, box, "cm1", "any")).end.exit_code == 3
    assert [e.id for e in await links.of_sandbox(us.store, box, limit=9, before=None)] == [
        link["id"]
    ]
    assert await operate(tenant.eu, f"{path}/move", key="go", region="us") == move
    assert await operate(tenant.us, f"{path}/snapshots", key="once") == snapshot
    assert (await get(tenant.eu, "/sandboxes/dev"))["id"] == box
    assert not (await get(tenant.eu, "/sandboxes", include_deleted=True))["items"]
    assert not (await get(tenant.eu, "/volumes"))["items"]
    volume = await get(tenant.us, "/volumes/work")
    assert (volume["writer_id"], volume["version"]) == (box, 2)
    assert (await get(tenant.eu, f"/snapshots/{snapshot['result']['snapshot_id']}"))["volumes"]

    rollback = {"snapshot_id": snapshot["result"]["snapshot_id"]}
    refused(
        await tenant.eu.post(f"/v1{path}/rollback", json=rollback), 400, "invalid_request", "copy"
    )
    await operate(tenant.us, f"{path}/pause")
    async with AsyncClient(us.url, tenant.key) as client:
        await (await AsyncSandbox.get("dev", client=client)).move("eu")
    assert (await get(tenant.eu, path))["state"] == "suspended"
    await operate(tenant.us, f"{path}/wake")
    await operate(tenant.eu, f"{path}/move", region="eu")

    # Each event is in one region's own history, and the sandbox's has them all, in order.
    own = [e for http in tenant.api.values() for e in await paged(http, "/events")]
    whole = await paged(tenant.us, "/events", sandbox_id=box, limit=7)
    ids = [each["id"] for each in whole]
    assert sorted(ids) == sorted(each["id"] for each in own if each["subject"] == box)
    assert len(set(ids)) == len(ids)
    stays = [
        e["source"][-2:] for e in whole if e["type"] in ("sandbox.requested", "sandbox.arrived")
    ]
    assert stays == ["eu", "us", "eu"]
    back = await paged(tenant.eu, "/events", sandbox_id=box, limit=7, order="newest")
    assert [each["id"] for each in back] == ids[::-1]
    for each in own:
        if each["subject"] == box:
            page = await get(tenant.eu, "/events", sandbox_id=box, cursor=each["cursor"], limit=1)
            assert [e["id"] for e in page["items"]] == ids[ids.index(each["id"]) + 1 :][:1]

    async def has_all():
        return len(live) >= len(ids)

    await until(has_all)
    following.cancel()
    assert [each["id"] for each in live] == ids
    paused = next(each for each in whole if each["type"] == "sandbox.paused")
    then = await get(tenant.eu, path, as_of=paused["id"])
    assert (then["state"], then["region"]) == ("paused", "us")
    kinds = [each["kind"] for each in await paged(tenant.eu, "/operations", target_id=box, limit=3)]
    assert kinds[::-1] == [
        *("create", "snapshot", "move", "suspend", "wake", "pause"),
        *("move", "suspend", "wake", "move"),
    ]

    for cell in cells:
        await get(tenant.api[cell.name], "/usage")
    query = "SELECT since, until FROM usage_spans WHERE subject = $1 AND memory_mib > 0"
    spans = sorted(
        [tuple(row) for cell in cells for row in await cell.store.pool.fetch(query, box)]
    )
    assert all(one[1] <= other[0] for one, other in pairwise(spans))


async def test_what_the_other_region_cannot_take_is_refused_before_a_suspend(cells, tenant):
    box = await create(tenant.eu, name="twin")
    twin = await create(tenant.us, name="twin")

    async def move(region="us"):
        return await tenant.eu.post(f"/v1/sandboxes/{box}/move", json={"region": region})

    refused(await move("mars"), 400, "invalid_request", "there is us")
    refused(await move(), 409, "name_taken", "twin")
    await tenant.us.delete(f"/v1/sandboxes/{twin}", params=WAIT)
    await quotas.put(cells.us.store, tenant.id, Quota(sandboxes=0))
    refused(await move(), 422, "unsatisfiable", "quota")
    cells.cut()
    refused(await move(), 503, "unavailable", "us")
    confine = "UPDATE tenants SET regions = '{eu}' WHERE id = $1"
    await cells.eu.store.pool.execute(confine, tenant.id)
    refused(await move(), 403, "permission_denied", "us")
    for region, *problem in (
        ("us", 403, "permission_denied", "us"),
        ("eu", 400, "invalid_request", "another"),
    ):
        body = {"replica_region": region}
        refused(await tenant.eu.patch(f"/v1/sandboxes/{box}", json=body), *problem)
    assert len(await paged(tenant.eu, "/operations", target_id=box)) == 1


async def test_a_move_that_fails_leaves_it_running_and_nothing_behind(cells, tenant, monkeypatch):
    box = await create(tenant.eu)
    monkeypatch.setattr(cells.us.worker, "has_no_bucket", True)
    answer = await tenant.eu.post(f"/v1/sandboxes/{box}/move", params=WAIT, json={"region": "us"})
    assert answer.json()["error"]["code"] == "store_unreachable"
    await until_info(tenant.us, box, lambda e: (e["state"], e["region"]) == ("running", "eu"))

    async def is_dropped():
        query = "SELECT true FROM replications WHERE sandbox_id = $1"
        return not await cells.eu.store.pool.fetchval(query, box)

    await until(is_dropped)
    query = "SELECT region FROM replicas WHERE tenant_id = $1"
    assert await cells.us.store.pool.fetchval(query, tenant.id) is None


@pytest.mark.parametrize(
    ("region", "point"),
    [("eu", "before_commit"), ("eu", "committed"), ("us", "arriving"), ("us", "arrived")],
)
async def test_it_arrives_whichever_api_dies(cells, tenant, region, point):
    box, cell = await create(tenant.eu, env={"A": "b"}), getattr(cells, region)
    (cell.crash_points / f"api.move.{point}").touch()
    move = (await tenant.eu.post(f"/v1/sandboxes/{box}/move", json={"region": "us"})).json()
    await asyncio.to_thread(cell.processes["api"].wait, 100)
    expected = {"before_commit": ["eu"], "arrived": ["us"]}.get(point, [])
    assert await owners(cells, box) == expected
    await cells.heal()
    await until_info(tenant.eu, box, lambda e: (e["state"], e["region"]) == ("running", "us"))
    assert (await get(tenant.us, f"/operations/{move['id']}"))["state"] == "succeeded"
    assert await variables.load_env(cells.us.store, cells.us.encryption_key, box) == {"A": "b"}


async def test_a_replica_follows_the_checkpoints_and_goes_with_its_sandbox(cells, tenant):
    store, box = cells.us.store, await create(tenant.eu, replica_region="us", env={"A": "b"})
    first = await until_info(tenant.eu, box, lambda e: e["replica_saved_at"])
    assert first["replica_age_s"] >= 0 and first["replica_error"] is None
    await operate(tenant.eu, f"/sandboxes/{box}/suspend")
    await until_info(tenant.eu, box, lambda e: e["replica_saved_at"] > first["replica_saved_at"])
    sent = {e.layer_id: e for e in cells.us.worker.snapshotter_orders if e.tenant_id == tenant.id}
    older, newer = sent.values()
    assert newer.parent_id == older.layer_id
    assert not (await get(tenant.us, "/sandboxes"))["items"]

    before = await store.pool.fetch("TABLE replicas ORDER BY id")
    await writes.rebuild(store)
    assert await store.pool.fetch("TABLE replicas ORDER BY id") == before
    assert newer.layer_id in [e.id for e in (await backups.layers_in_use(store.pool)).of_tenants]
    await tenant.eu.delete(f"/v1/sandboxes/{box}", params=WAIT)

    async def is_removed():
        await get(tenant.us, "/usage")
        await retention.remove_old(store, 0)
        return not await store.pool.fetch("SELECT FROM replicas WHERE tenant_id = $1", tenant.id)

    await until(is_removed)
    for query in (
        "SELECT FROM layer_uses WHERE holder_id = $1",
        "SELECT FROM sandbox_env WHERE sandbox_id = $1",
        "SELECT FROM imported_events WHERE subject = 'sb' || substr($1, 3)",
    ):
        assert not await store.pool.fetch(query, newer.sandbox_id)


async def test_a_region_is_lost_returns_and_is_emptied(servers):
    async with running_cells(servers) as cells, admin_of(cells.us) as admin:
        (eu, us), tenant = cells, cells.tenant
        box = await create(tenant.eu, name="kept", replica_region="us", env={"A": "b"})
        plain = await create(tenant.eu)
        await until_info(tenant.eu, box, lambda e: e["replica_saved_at"])
        path, lost = f"/v1/sandboxes/{box}", "/v1/admin/regions/eu/lost"
        refused(await admin.post(lost), 409, "wrong_state", "still answers")
        refused(await admin.post(lost, json={"force": True}), 409, "wrong_state", "is answering")

        cells.cut()
        await operate(tenant.eu, f"/sandboxes/{box}/snapshots")  # It is only cut off.
        await until_info(tenant.eu, box, lambda e: e["replica_error"] == "region_unreachable")
        eu.kill()
        assert (await admin.post(lost)).json() == {"replicas": 1}
        taken = await get(tenant.us, "/sandboxes/kept")
        assert (taken["id"], taken["state"], taken["cause"]) == (box, "suspended", "region_lost")
        answer = await tenant.us.post(f"{path}/commands", json={"shell": "true"})
        refused(answer, 409, "wrong_state", "region_lost")
        await operate(tenant.us, f"/sandboxes/{box}/wake")
        assert await variables.load_env(us.store, us.encryption_key, box) == {"A": "b"}
        history = await paged(tenant.us, "/events", sandbox_id=box)
        assert history[0]["type"] == "sandbox.requested"
        assert (await get(tenant.us, f"/operations/{history[0]['operationid']}"))[
            "kind"
        ] == "create"

        await eu.start()
        for reference in (box, "kept"):
            answer = await tenant.eu.post(f"/v1/sandboxes/{reference}/pause")
            refused(answer, 503, "unavailable", "may have taken")
        await operate(tenant.eu, f"/sandboxes/{plain}/pause")
        await cells.heal()
        await until_info(tenant.eu, box, lambda e: e["region"] == "us")

        async def has_no_vm():
            return [e.goal for e in eu.worker.orders if e.sandbox_id == box][-1] == "gone"

        await until(has_no_vm)
        assert await owners(cells, box) == ["us"]
        await until_info(
            tenant.us, box, lambda e: e["replica_region"] == "eu" and e["replica_saved_at"]
        )

        for http in tenant.api.values():
            await create(http, name="twin")
        await quotas.put(eu.store, tenant.id, Quota(sandboxes=0))
        evacuation = admin_commands.Evacuation(["eu"], 2)
        await evacuation.run(AdminClient(admin))
        assert evacuation.moved == 1 and "twin" in str(evacuation.staying)
        info = await get(tenant.eu, f"/sandboxes/{box}")
        assert (info["region"], info["state"]) == ("eu", "running")
