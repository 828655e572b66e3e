"""Making, listing and revoking keys and links, in one region and in two."""

import asyncio
import json
from datetime import timedelta

import pytest

from sandlot import AsyncClient, AuthenticationError, PermissionDeniedError
from sandlot_shared.store.config import links, tenants, webhooks
from tests.api_fixtures import refused
from tests.keys.conftest import expire, headers_of, new_key, revoke, status_with, until


async def listed(api, key):
    page = await api.http.get("/v1/keys", params={"include_inactive": True, "limit": 1000})
    return next(each for each in page.json()["items"] if each["id"] == key["id"])


async def events_of(api, key, *types):
    page = await api.http.get("/v1/events", params={"type": types, "limit": 1000})
    return [each for each in page.json()["items"] if key["id"] in json.dumps(each)]


async def test_a_keys_life_through_the_sdk(api):
    async with AsyncClient(api.url, api.key) as owner:
        made = await owner.keys.create("ci ü", scopes=["read"], expires_in_s=3600)
        assert made.key not in repr(made) and made.last_used_at is None
        assert abs(made.expires_at - made.created_at - timedelta(hours=1)) < timedelta(seconds=1)
        async with AsyncClient(api.url, made.key) as reader:
            with pytest.raises(PermissionDeniedError, match="scope manage"):
                await reader.keys.list()

            async def is_used():
                return (await owner.keys.list())[0].last_used_at

            await until(is_used)
            assert (await tenants.identify(api.backend.store, made.key)).was_used_lately
            for _ in range(2):
                await owner.keys.revoke(made.id)
            with pytest.raises(AuthenticationError):
                await reader.keys.list()
        assert made.id not in [each.id for each in await owner.keys.list()]
        newest = (await owner.keys.list(include_inactive=True))[0]
        assert (newest.label, newest.scopes, newest.state) == ("ci ü", ["read"], "revoked")
    history = await events_of(api, {"id": made.id}, "key.*")
    assert [each["type"] for each in history] == ["key.created", "key.revoked"]
    assert {each["actor"] for each in history} == {made.created_by}
    assert made.key not in str(history)


@pytest.mark.parametrize(
    "body",
    [
        *({"scopes": each} for each in ([], ["admin"], "read")),
        *({"label": each} for each in ("x" * 129, "\0")),
        *({"expires_in_s": each} for each in (0, 1e300)),
    ],
)
async def test_bad_input_is_refused_by_name(api, body):
    refused(await api.http.post("/v1/keys", json=body), 400, "invalid_request", *body)


async def test_a_repeated_request_makes_one_key(api):
    first, second = [
        await api.http.post("/v1/keys", headers={"Idempotency-Key": "once"}) for _ in range(2)
    ]
    assert first.json()["scopes"] == ["use"]
    refused(second, 409, "wrong_state", first.json()["id"])


async def test_nothing_outlives_the_key_that_made_it(api):
    brief, box = await new_key(api, expires_in_s=600), (await api.create())["sandbox_id"]
    assert (await new_key(api, by=brief))["expires_at"] == brief["expires_at"]
    longer = await api.http.post("/v1/keys", json={"expires_in_s": 601}, headers=headers_of(brief))
    refused(longer, 403, "permission_denied", "outlives")
    link = await api.http.post(f"/v1/sandboxes/{box}/ports/80/links", headers=headers_of(brief))
    assert link.json()["expires_at"] == brief["expires_at"]


async def test_the_keys_that_a_key_made_end_only_with_cascade(api):
    child = await new_key(api, by=(parent := await new_key(api)))
    grandchild, other = await new_key(api, by=child), await new_key(api)
    await revoke(api, parent)
    assert [await status_with(api, each) for each in (parent, child)] == [401, 200]
    await revoke(api, parent, cascade=True)
    assert [await status_with(api, each) for each in (child, grandchild, other)] == [401, 401, 200]


async def test_another_tenant_has_its_own_keys_and_limits(api, monkeypatch):
    store, ours = api.backend.store, await new_key(api)
    issued = await tenants.issue_key(store, await tenants.ensure_tenant(store, "other"))
    theirs = headers_of({"key": issued.key})
    refused(await api.http.delete(f"/v1/keys/{ours['id']}", headers=theirs), 404, "not_found")
    monkeypatch.setattr(tenants, "MAX_ACTIVE_KEYS", 3)
    answers = await asyncio.gather(*(api.http.post("/v1/keys", headers=theirs) for _ in range(6)))
    assert sorted(each.status_code for each in answers) == [201] * 2 + [429] * 4
    first = (await api.http.get("/v1/keys?limit=2", headers=theirs)).json()
    rest = await api.http.get("/v1/keys", params={"cursor": first["next_cursor"]}, headers=theirs)
    assert [each["id"] for each in rest.json()["items"]] == [issued.id]
    await api.http.delete(f"/v1/keys/{first['items'][0]['id']}", headers=theirs)
    monkeypatch.setattr(tenants, "MAX_NEW_KEYS_A_DAY", 3)
    refused(await api.http.post("/v1/keys", headers=theirs), 429, "too_many", "a day")


@pytest.mark.parametrize("end", [revoke, expire])
async def test_a_keys_end_is_that_of_its_requests_links_and_webhooks(api, end):
    key, box = await new_key(api), (await api.create())["sandbox_id"]
    http, own, store = api.http, headers_of(key), api.backend.store
    link = (await http.post(f"/v1/sandboxes/{box}/ports/80/links", headers=own)).json()
    visitor = {"Host": link["url"].removeprefix("http://")}
    refused(await http.get("/", headers=visitor), 502, "port_unreachable")
    upload_url = (await http.get("/templates/t/files/abc", headers=own)).json()["url"]
    hook, path = {"url": "http://127.0.0.1:1/hook"}, f"/v1/webhooks/{end.__name__}"
    (await http.put(path, json=hook, headers=own)).raise_for_status()

    quiet = "/v1/events?type=sandbox.paused"
    requests = asyncio.gather(
        http.get(quiet, headers=own | {"Accept": "text/event-stream"}),
        http.get(f"{quiet}&wait=3600", headers=own),
        http.post("/v1/sandboxes?wait=3600", json={"queue_timeout_s": 3600}, headers=own),
    )
    upload = f"PUT {upload_url.removeprefix(api.url)}"
    async with api.connection(api.head(upload, "Content-Length: 9999") + b"a") as (reader, _):

        async def are_open():
            return api.open_requests == 4

        await until(are_open)
        await end(api, key)
        assert b" 401 " in await reader.readline()
    stream, poll, create = await requests
    assert "event: error" in stream.text and "unauthorized" in stream.text
    for answer in (poll, create):
        refused(answer, 401, "unauthorized")

    refused(await http.get("/", headers=visitor), 403, "permission_denied")
    assert (await http.get(f"/v1/sandboxes/{box}/links")).json()["items"] == []
    assert (await http.put(upload_url)).status_code == 401
    await api.number_events()
    claims = await webhooks.claim_due(store, api.backend.encryption_key, timedelta())
    assert end.__name__ not in [each.name for each in claims]
    assert (await http.get(path)).json()["state"] == "disabled"
    refused(await http.post(f"{path}/replay"), 409, "wrong_state", "set it again")
    assert (await http.put(path, json=hook)).json()["state"] == "active"


async def test_only_a_keys_id_can_be_asked_for_as_an_actor(api):
    key = await new_key(api, label="ci")
    for actor in key["key"], key["label"], key["id"][:8], "":
        hook = {"url": "http://127.0.0.1:9/", "actor": actor}
        for answer in (
            await api.http.get("/v1/events", params={"actor": actor}),
            await api.http.put("/v1/webhooks/by-actor", json=hook),
        ):
            refused(answer, 400, "invalid_request", "actor")
            assert key["key"] not in answer.text
    assert (await api.http.get("/v1/events", params={"actor": key["id"]})).is_success


async def test_a_link_is_revoked_alone(api, monkeypatch):
    path = f"/v1/sandboxes/{(await api.create())['sandbox_id']}"
    monkeypatch.setattr(links, "MAX_LINKS", 2)
    gone, kept, third = [await api.http.post(f"{path}/ports/80/links") for _ in range(3)]
    refused(third, 429, "too_many")
    gone, kept = gone.json(), kept.json()
    assert (await api.http.delete(f"{path}/links/{gone['id']}")).status_code == 204
    refused(await api.http.delete(f"{path}/links/{gone['id']}"), 404, "not_found")
    for link, status in (gone, 403), (kept, 502):
        visitor = {"Host": link.pop("url").removeprefix("http://")}
        assert (await api.http.get("/", headers=visitor)).status_code == status
    await links.prune(api.backend.store)
    assert (await api.http.get(f"{path}/links")).json()["items"] == [kept]
    history = await events_of(api, gone, "link.*")
    assert [each["type"] for each in history] == ["link.created", "link.revoked"]


async def test_keys_are_managed_from_any_region_and_hold_in_all(regions):
    home, away = regions
    key, box = await new_key(away, "read", expires_in_s=3600), (await away.create())["sandbox_id"]
    assert key["id"].endswith(away.backend.store.region)

    async def answers(status):
        return {await status_with(api, key) for api in regions} == {status}

    await until(lambda: answers(200))
    (copy,) = [each for each in await tenants.list_keys(home.backend.store) if each.id == key["id"]]
    assert (copy.scopes, copy.expires_at is None) == (["read"], False)

    async def is_use_known_at_home():
        return (await listed(home, key))["last_used_at"]

    await until(is_use_known_at_home)
    own = headers_of(key)
    for api in regions:
        assert (await api.http.get(f"/v1/sandboxes/{box}", headers=own)).is_success
        refused(
            await api.http.delete(f"/v1/sandboxes/{box}", headers=own), 403, "permission_denied"
        )
        refused(await api.http.post("/v1/keys", headers=own), 403, "permission_denied")
    quiet = f"/v1/events?sandbox_id={box}&type=sandbox.paused&wait=3600"
    polls = asyncio.gather(*(api.http.get(quiet, headers=own) for api in regions))

    async def are_open():
        return away.open_requests == 2

    await until(are_open)
    await revoke(away, key)
    assert [each.status_code for each in await polls] == [401, 401]
    await until(lambda: answers(401))
