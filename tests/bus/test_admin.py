"""The operators' API, and `sandlot admin` over it and without it."""

import asyncio
import json
import os
import re
import sys

import httpx
from httpx_sse import aconnect_sse

from sandlot_api.http.app import openapi_document
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import operator_keys
from tests.api_fixtures import refused
from tests.support import DIRECT

ROUTES = [
    (method.upper(), re.sub(r"{\w+}", "1", path))
    for path, methods in openapi_document()["paths"].items()
    for method in methods
    if path.startswith("/v1/")
]


def bearer(key):
    return {"Authorization": f"Bearer {key}", "X-API-Key": key}


def operator_of(running, store):
    headers = bearer(keys.first_operator_key(running.key, store.region))
    url = running.api.base_url.join("/v1/admin")
    return httpx.AsyncClient(base_url=url, headers=headers, timeout=120, **DIRECT)


async def sandlot_admin(environ, *arguments, code=0):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SANDLOT_")}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "sandlot_cli", "admin", *arguments),
        env=inherited | environ,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    out, errors = await process.communicate()
    assert process.returncode == code, errors.decode()
    return (errors if code else out).decode().strip()


async def test_operators_manage_a_region_and_their_history_says_who_did(region, store):
    async with region() as running, operator_of(running, store) as first:
        await each_kind_of_key_opens_only_its_own_routes(running, first)
        made = (await first.post("/operator-keys", json={"label": "ann"})).json()
        async with httpx.AsyncClient(
            base_url=first.base_url, headers=bearer(made["key"]), timeout=120, **DIRECT
        ) as ann:
            await tenants_keys_and_quotas(running, ann, made["id"])
            await workers_and_host_lists(running, ann)
            await bad_input_is_refused(ann, made["id"])
            history = (await ann.get("/events", params={"actor": made["id"]})).json()["items"]
            assert [each["type"] for each in history] == [
                *("tenant.created", "quota.changed", "quota.changed"),
                *("worker.drain_started", "worker.drain_ended"),
                *("host_list.set", "host_list.deleted"),
            ]
            await a_revoked_key_loses_its_stream(first, ann, made["id"])


async def each_kind_of_key_opens_only_its_own_routes(running, first):
    assert sum(path.startswith("/v1/admin/") for _, path in ROUTES) > 15
    of_another_region = bearer(keys.first_operator_key(running.key, "other"))
    for method, path in ROUTES:
        is_admin = path.startswith("/v1/admin/")
        for headers in ({}, bearer(""), of_another_region) if is_admin else (first.headers,):
            headers = {name: value.strip() for name, value in headers.items()}
            refused(await running.api.request(method, path, headers=headers), 401, "unauthorized")
    assert (await running.api.get("/v2/sandboxes", headers=first.headers)).status_code == 401


async def tenants_keys_and_quotas(running, ann, ann_id):
    tenant = (await ann.put("/tenants/beta")).json()
    assert (await ann.put("/tenants/beta")).json() == tenant
    page = (await ann.get("/tenants", params={"limit": 1})).json()
    assert [each["name"] for each in page["items"]] == ["acme"]
    rest = (await ann.get("/tenants", params={"cursor": page["next_cursor"]})).json()
    assert rest == {"items": [tenant], "next_cursor": None}

    key = (await ann.post("/tenants/beta/keys", json={"scopes": ["read"]})).json()
    listed = (await ann.get("/keys", params={"tenant": "beta"})).json()["items"]
    assert [(each["id"], "key" in each) for each in listed] == [(key["id"], False)]

    await ann.patch("/tenants/beta/quota", json={"sandboxes": 1, "memory_mib": 600})
    for _ in range(2):
        await ann.patch("/tenants/beta/quota", json={"memory_mib": None, "disk_mib": 0})
    quota = (await ann.get("/tenants/beta/quota")).json()
    unlimited = dict.fromkeys(("memory_mib", "volume_mib", "requests_per_s"))
    assert quota == {"sandboxes": 1, "disk_mib": 0} | unlimited
    own = (await running.api.get("/v1/events", headers=bearer(key["key"]))).json()["items"]
    assert [(each["type"], each["actor"]) for each in own] == [
        (name, ann_id) for name in ("key.created", "quota.changed", "quota.changed")
    ]

    assert (await ann.delete(f"/keys/{key['id']}")).status_code == 204
    refused(await running.api.get("/v1/events", headers=bearer(key["key"])), 401, "unauthorized")
    assert (await ann.get("/tenants/beta/usage")).json()["sandboxes"] == 0


async def workers_and_host_lists(running, ann):
    box = (await running.api.post("/v1/sandboxes?wait=60")).json()["sandbox_id"]
    (held,) = (await ann.get("/workers/w/sandboxes")).json()["items"]
    assert (held["id"], held["worker_id"]) == (box, "w")
    assert (await ann.get(f"/sandboxes/{box}")).json() == held
    await running.api.delete(f"/v1/sandboxes/{box}?wait=60")
    for action in ("drain", "drain", "undrain"):
        assert (await ann.post(f"/workers/w/{action}")).status_code == 204
        (worker,) = (await ann.get("/workers")).json()["items"]
        assert worker["draining"] is (action == "drain")

    for _ in range(2):
        await ann.put("/host-lists/code", json={"entries": ["https://Git.test/"]})
    lists = (await running.api.get("/v1/host-lists")).json()
    assert lists["items"] == [{"name": "code", "entries": ["git.test"]}]
    assert (await ann.get("/host-lists")).json() == lists
    assert (await ann.delete("/host-lists/code")).status_code == 204


async def bad_input_is_refused(ann, ann_id):
    for method, path, body, status in (
        ("PUT", "/tenants/a%20b", None, 400),
        ("PUT", "/tenants/a%00", None, 400),
        ("PUT", "/tenants/acme@eu", None, 400),
        ("GET", "/tenants?cursor=x", None, 400),
        ("GET", "/tenants?limit=1001", None, 400),
        ("GET", "/keys?tennant=acme", None, 400),
        ("GET", "/keys?tenant=nobody", None, 404),
        ("GET", "/tenants/acme/usage?since=soon", None, 400),
        ("PATCH", "/tenants/acme/quota", {"sandboxes": -1}, 400),
        ("PATCH", "/tenants/acme/quota", {"requests_per_s": 0}, 400),
        ("PATCH", "/tenants/acme/quota", {"boxes": 1}, 400),
        ("PATCH", "/tenants/nobody/quota", {}, 404),
        ("PUT", "/host-lists/code", {"entries": []}, 400),
        ("PUT", "/host-lists/code", {"entries": ["*"]}, 400),
        ("PUT", "/host-lists/big", {"entries": [f"host{n}.test" for n in range(20_000)]}, 413),
        ("DELETE", "/host-lists/none", None, 404),
        ("POST", "/workers/none/drain", None, 404),
        ("POST", "/operator-keys", {"label": "x" * 129}, 400),
        ("DELETE", f"/operator-keys/{ann_id}", None, 400),
        ("DELETE", f"/keys/{ann_id}", None, 404),
    ):
        answer = await ann.request(method, path, json=body)
        assert answer.status_code == status, (path, answer.text)


async def a_revoked_key_loses_its_stream(first, ann, ann_id):
    seen = []
    async with aconnect_sse(ann, "GET", "/events", params={"type": "tenant.*"}) as stream:
        async for event in stream.aiter_sse():
            seen.append(event.event)
            if len(seen) == 2:
                await first.put("/tenants/live")
            elif len(seen) == 3:
                await first.delete(f"/operator-keys/{ann_id}")
    assert seen == [*["tenant.created"] * 3, "error"]
    refused(await ann.get("/tenants"), 401, "unauthorized")


async def test_the_first_key_stays_revoked_and_ends_with_the_regions_key(store):
    async def works(region_key):
        return await operator_keys.identify(
            store, keys.first_operator_key(region_key, store.region)
        )

    old, new = keys.new_key(), keys.new_key()
    await operator_keys.register_first(store, old)
    issued = await operator_keys.issue(store, "", await works(old))
    await operator_keys.register_first(store, new)
    assert not await works(old)
    await operator_keys.revoke(store, await works(new), issued.id)
    await operator_keys.register_first(store, new)
    assert not await works(new)
    assert await operator_keys.identify(store, issued.key) == issued.id


async def test_the_command_needs_either_a_key_or_the_database(
    region, store, database_url, tmp_path
):
    on_database = {
        "SANDLOT_REGION": store.region,
        "SANDLOT_DATABASE_URL": database_url,
        "SANDLOT_NATS_URL": "unused",
        "SANDLOT_ENCRYPTION_KEY_FILE": str(tmp_path / "key"),
    }
    key = await sandlot_admin(on_database, "operator-key", "create")  # No api runs yet.
    async with region() as running:
        over_http = {"SANDLOT_URL": str(running.api.base_url), "SANDLOT_OPERATOR_KEY": key}
        tenant_key = await sandlot_admin(over_http, "key", "create", "acme")
        assert (await running.api.get("/v1/secrets", headers=bearer(tenant_key))).is_success
        assert await sandlot_admin(over_http, "drain", "w") == "w is drained."
        shown = await sandlot_admin(over_http, "events", "--type=worker.drain_started", "--json")
        assert json.loads(shown)["actor"] == await operator_keys.identify(store, key)
        wrong = over_http | {"SANDLOT_OPERATOR_KEY": tenant_key}
        assert "not an operator's key" in await sandlot_admin(wrong, "workers", code=1)
