"""A tenant's configuration, templates and usage, through the apis of two regions."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest

from sandlot_api.e2b import names
from sandlot_shared.protocol.transfers import Transfer
from sandlot_shared.runtime.keys import first_operator_key
from sandlot_shared.store.projections import sandboxes, templates, writes
from tests.api_fixtures import WAIT, refused, succeeded
from tests.bus.conftest import until
from tests.support import DIRECT


@pytest.fixture
async def admin(cells):
    headers = {"Authorization": f"Bearer {first_operator_key(cells.eu.encryption_key, 'eu')}"}
    url = f"{cells.eu.url}/v1/admin"
    async with httpx.AsyncClient(base_url=url, headers=headers, timeout=120, **DIRECT) as http:
        yield http


@pytest.fixture
async def receiver():
    """Takes webhooks' deliveries, and keeps their events in `got`."""
    got = []

    async def take(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        length = int(head.partition(b"content-length:")[2].split()[0])
        got.append(json.loads(await reader.readexactly(length)))
        writer.write(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(take, "127.0.0.1") as server:
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", got=got)


async def build(http, **body):
    body = {"image": "base", **body}
    built = succeeded(await http.post("/v1/templates/app/builds", params=WAIT, json=body))
    return built["result"]["version"]


async def create(http, **body):
    made = succeeded(await http.post("/v1/sandboxes", params=WAIT, json=body))
    return (await http.get(f"/v1/sandboxes/{made['sandbox_id']}")).json()


async def version_of(cell, box):
    return (await sandboxes.load(cell.store, box["id"])).spec.template_version


async def until_tagged(tenant, expected):
    """Until every region lists just these versions of `app`, with these tags."""

    async def is_so():
        for http in tenant.api.values():
            found = (await http.get("/v1/templates")).json()["items"]
            if {v["id"]: v["tags"] for each in found for v in each["versions"]} != expected:
                return False
        return True

    await until(is_so)


async def until_stored(cell, tenant, count):
    async def is_so():
        query = "SELECT count(*) FROM snapshots WHERE tenant_id = $1 AND kind = 'template'"
        return await cell.store.pool.fetchval(query, tenant.id) == count

    await until(is_so)


async def until_status(http, path, status, **request):
    async def is_so():
        return (await http.get(path, **request)).status_code == status

    await until(is_so)


def copies(cell, tenant):
    transfers = (each for each in cell.worker.snapshotter_orders if isinstance(each, Transfer))
    return {each.operation_id for each in transfers if each.tenant_id == tenant.id and each.foreign}


async def test_a_templates_bytes_travel_once_at_its_first_use(cells, tenant):
    version = await build(tenant.eu, tags=["latest", "used"], memory_mib=256, start="serve")
    unused = await build(tenant.eu, tags=["unused"])
    await until_tagged(tenant, {version: ["latest", "used"], unused: ["unused"]})
    assert not copies(cells.us, tenant)
    boxes = await asyncio.gather(*(create(tenant.us, template="app") for _ in range(5)))
    assert {(each["region"], each["memory_mib"]) for each in boxes} == {("us", 256)}
    assert await version_of(cells.us, boxes[0]) == version
    assert len(copies(cells.us, tenant)) == 1
    assert (await tenant.us.get("/v1/snapshots")).json()["items"] == []
    refused(await cells.tenant.us.get("/v1/templates/app"), 404, "not_found")
    copy = (await templates.resolve(cells.us.store, tenant.id, "app")).snapshot
    assert (copy.start, copy.awaits_entrypoint) == ("serve", False)
    (await tenant.us.patch("/v1/templates/app", json={"pool_size": 2})).raise_for_status()
    assert (await templates.pools(cells.us.store, {}))[copy.layer.id] == 2
    cells.cut()
    await writes.rebuild(cells.us.store)
    assert (await create(tenant.us, template="app:used"))["state"] == "running"
    answer = await tenant.us.post("/v1/sandboxes", json={"template": "app:unused"})
    refused(answer, 503, "unavailable", "the region eu")
    await cells.heal()
    assert (await tenant.us.post("/sandboxes", json={"templateID": "app:unused"})).is_success
    (await tenant.eu.delete("/v1/templates/app")).raise_for_status()
    await until_tagged(tenant, {})
    await until_stored(cells.us, tenant, 0)


async def test_versions_and_tags_from_both_sides_of_a_cut_converge(cells, tenant):
    first, doomed = await build(tenant.eu), await build(tenant.eu, tags=["doomed"])
    await until_tagged(tenant, {first: ["latest"], doomed: ["doomed"]})
    cells.cut()
    of_eu, of_us = await build(tenant.eu), await build(tenant.us)
    (await tenant.us.patch(f"/v1/templates/app:{first}", json={"tag": "stable"})).raise_for_status()
    (await tenant.us.delete("/v1/templates/app:doomed")).raise_for_status()
    (await tenant.eu.patch("/v1/templates/app:doomed", json={"tag": "late"})).raise_for_status()
    await cells.heal()
    await until_tagged(tenant, {first: ["stable"], of_eu: [], of_us: ["latest"]})
    await until_stored(cells.eu, tenant, 2)
    # As if the clock of us had been a year ahead at its build.
    for cell in cells:
        ahead = "UPDATE shared_tags SET rank = rank + 3e13 WHERE version_id = $1"
        await cell.store.pool.execute(ahead, of_us)
    (await tenant.eu.patch("/v1/templates/app:stable", json={"tag": "latest"})).raise_for_status()
    await until_tagged(tenant, {first: ["latest", "stable"], of_eu: [], of_us: []})
    untag = {"name": "app", "tags": ["stable"]}
    (await tenant.us.request("DELETE", "/templates/tags", json=untag)).raise_for_status()
    await until_tagged(tenant, {first: ["latest"], of_eu: [], of_us: []})
    (await tenant.eu.delete("/v1/templates/app:latest")).raise_for_status()
    await until_tagged(tenant, {of_eu: [], of_us: ["latest"]})


async def test_a_template_from_before_the_upgrade_stays_until_it_is_tagged_again(cells, tenant):
    cells.cut()
    old = await build(tenant.eu, tags=["latest", "local"])
    for unshare in "shared_tags WHERE true", "sync_log WHERE kind IN ('version', 'tag')":
        await cells.eu.store.pool.execute(f"DELETE FROM {unshare} AND tenant_id = $1", tenant.id)
    await cells.heal()
    await writes.rebuild(cells.eu.store)
    refused(await tenant.us.get("/v1/templates/app"), 404, "not_found")
    (await tenant.eu.patch("/v1/templates/app", json={"tag": "latest"})).raise_for_status()
    await until_status(tenant.us, "/v1/templates/app", 200)
    assert await version_of(cells.us, await create(tenant.us, template="app")) == old
    assert await version_of(cells.eu, await create(tenant.eu, template="app:local")) == old


async def test_a_webhook_gets_each_regions_events_once(cells, tenant, receiver, monkeypatch):
    await create(tenant.us)
    monkeypatch.setattr(cells.us.link, "is_tapped", True)
    cells.cut()
    hook = {"url": receiver.url, "types": ["sandbox.created", "secret.set"]}
    (await tenant.eu.put("/v1/webhooks/hook", json=hook)).raise_for_status()
    (await tenant.eu.put("/v1/secrets/token", json={"value": "hunter2"})).raise_for_status()
    during = await create(tenant.us)
    await cells.heal()
    await until_status(tenant.us, "/v1/webhooks/hook", 200)
    lasts = [(await create(http))["id"] for http in tenant.api.values()]

    async def has_lasts():
        return set(lasts) <= {each["subject"] for each in receiver.got}

    await until(has_lasts)
    subjects = [each["subject"] for each in receiver.got]
    assert sorted(subjects) == sorted([tenant.id, during["id"], *lasts])
    assert [each["name"] for each in (await tenant.us.get("/v1/secrets")).json()["items"]] == [
        "token"
    ]
    assert cells.us.link.carried and b"hunter2" not in cells.us.link.carried
    assert not [cell for cell in cells if "hunter2" in cell.log("api")]


async def test_a_webhook_gets_a_moved_sandboxs_events_once(tenant, receiver):
    box = (await create(tenant.eu))["id"]
    hook = {"url": receiver.url, "sandbox_id": box, "types": ["sandbox.paused", "sandbox.deleted"]}
    (await tenant.us.put("/v1/webhooks/hook", json=hook)).raise_for_status()
    await until_status(tenant.eu, "/v1/webhooks/hook", 200)
    path = f"/v1/sandboxes/{box}"
    succeeded(await tenant.eu.post(f"{path}/pause", params=WAIT))
    succeeded(await tenant.eu.post(f"{path}/move", params=WAIT, json={"region": "us"}))
    succeeded(await tenant.us.delete(path, params=WAIT))

    async def has_both():
        return {each["type"] for each in receiver.got} == set(hook["types"])

    await until(has_both)
    assert len({each["id"] for each in receiver.got}) == len(receiver.got)


async def test_a_key_is_revoked_while_its_home_is_down(cells, tenant):
    known = (await tenant.eu.post("/v1/keys", json={"scopes": ["use"]})).json()
    headers = {"Authorization": f"Bearer {known['key']}"}
    await until_status(tenant.us, "/v1/whoami", 200, headers=headers)
    cells.cut()
    unknown = (await tenant.eu.post("/v1/keys", json={"scopes": ["use"]})).json()
    cells.eu.kill("api")
    for key in known, unknown:
        assert (await tenant.us.delete(f"/v1/keys/{key['id']}")).status_code == 204
    refused(await tenant.us.get("/v1/whoami", headers=headers), 401, "unauthorized")
    await cells.heal()
    for key in known, unknown:
        headers = {"Authorization": f"Bearer {key['key']}"}
        for http in tenant.api.values():
            await until_status(http, "/v1/whoami", 401, headers=headers)


async def test_usage_adds_up_and_names_a_silent_region(cells, tenant, admin):
    for http, teams in (tenant.eu, "ab"), (tenant.us, "bc"):
        for team in teams:
            box = await create(http, metadata={"team": team})
            succeeded(await http.delete(f"/v1/sandboxes/{box['id']}", params=WAIT))

    async def usage(**query):
        return (await tenant.us.get("/v1/usage", params=query)).json()

    total, alone = await usage(), [await usage(regions=each) for each in ("eu", "us")]
    assert (total["sandboxes"], total["unreachable_regions"]) == (4, [])
    assert total["vcpu_seconds"] == pytest.approx(sum(each["vcpu_seconds"] for each in alone))
    first = await usage(by="metadata.team", limit=2)
    rest = await usage(by="metadata.team", limit=2, cursor=first["next_cursor"])
    parts = [(each["key"], each["sandboxes"]) for each in first["parts"] + rest["parts"]]
    assert (parts, rest["next_cursor"]) == ([("a", 1), ("b", 2), ("c", 1)], None)
    assert (await admin.get(f"/tenants/{tenant.name}/usage")).json()["sandboxes"] == 4
    refused(await tenant.us.get("/v1/usage?regions=mars"), 400, "invalid_request", "mars")
    cells.cut()
    partial = await usage()
    assert (partial["sandboxes"], partial["unreachable_regions"]) == (2, ["eu"])


async def test_a_confined_tenant_can_only_clear_out_another_region(cells, tenant, admin):
    path = f"/tenants/{tenant.name}/regions"
    for bad in {}, {"regions": []}, {"regions": ["mars"]}:
        refused(await admin.put(path, json=bad), 400, "invalid_request", "regions")
    await until_tagged(tenant, {await build(tenant.eu): ["latest"]})
    left = await create(tenant.us, template="app")
    cells.cut()
    confined = (await admin.put(path, json={"regions": ["eu"]})).json()
    assert confined == {"regions": ["eu"], "unreachable_regions": ["us"]}
    await cells.heal()
    await until_stored(cells.us, tenant, 0)
    assert (await tenant.us.get("/v1/templates")).json()["items"] == []
    for route in "/v1/sandboxes", f"/v1/sandboxes/{left['id']}/fork", "/v1/keys":
        refused(await tenant.us.post(route, json={}), 403, "permission_denied", "confined to eu")
    taken = await create(tenant.eu, template="app")
    snapshot = succeeded(
        await tenant.eu.post(f"/v1/sandboxes/{taken['id']}/snapshots", params=WAIT)
    )
    copy = f"/v1/snapshots/{snapshot['result']['snapshot_id']}/copy"
    refused(await tenant.eu.post(copy, json={"region": "us"}), 403, "permission_denied")
    for http in tenant.api.values():
        assert (await http.get("/v1/usage")).json()["sandboxes"] == 1
    assert (await admin.get(f"/tenants/{tenant.name}/usage")).json()["sandboxes"] == 2
    succeeded(await tenant.us.delete(f"/v1/sandboxes/{left['id']}", params=WAIT))
    (await admin.put(path, json={"regions": None})).raise_for_status()
    await until_status(tenant.us, "/v1/templates/app", 200)
    assert (await create(tenant.us, template="app"))["region"] == "us"


async def test_a_forwarded_create_and_an_e2b_build_find_a_version_just_built(cells, tenant):
    await build(tenant.eu)
    for _ in range(3):
        version = await build(tenant.eu)
        box = await create(tenant.eu, template="app", region="us")
        assert await version_of(cells.us, box) == version
    parent = f"app:{names.build_id(await build(tenant.eu))}"
    await until_status(tenant.us, f"/templates/aliases/{parent}", 200)
    begun = (await tenant.us.post("/v3/templates", json={"name": "child"})).json()
    path = f"/v2/templates/child/builds/{begun['buildID']}"
    (await tenant.us.post(path, json={"fromTemplate": parent})).raise_for_status()
    await until_status(tenant.eu, "/v1/templates/child", 200)
    assert len(copies(cells.us, tenant)) == 4
