"""An operator's ceiling on a tenant's network policy and public ports."""

import json
from functools import partial

from sandlot_shared.protocol.wire import Ceiling, NetworkPolicy
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import ceilings
from tests.api_fixtures import refused
from tests.bus.conftest import until
from tests.bus.test_admin import bearer, operator_of, sandlot_admin

OPEN = {"network": {"mode": "public"}, "public_ports": [0]}
NARROWED = {"network": {"mode": "allowlist", "allow": ["*.a.test", "@code"]}, "public_ports": [80]}


async def create(api, body, **more):
    answer = (await api.post("/v1/sandboxes?wait=120", json=body, **more)).json()
    assert answer["state"] == "succeeded", answer
    return answer["sandbox_id"]


async def has(api, box, wanted, **more):
    found = (await api.get(f"/v1/sandboxes/{box}", **more)).json()
    return {field: found[field] for field in wanted} == wanted


async def test_a_ceiling_binds_what_exists_and_what_is_asked_for(region, store):
    async with region() as running, operator_of(running, store) as operator:
        api = running.api
        await operator.put("/tenants/free")
        free = bearer((await operator.post("/tenants/free/keys")).json()["key"])
        theirs = await create(api, OPEN, headers=free)
        awake, asleep = await create(api, OPEN), await create(api, OPEN)
        await api.post(f"/v1/sandboxes/{asleep}/suspend?wait=120")
        await operator.put("/host-lists/code", json={"entries": ["git.test"]})
        await operator.put("/host-lists/more", json={"entries": ["x.a.test"]})

        environ = {
            "SANDLOT_URL": str(api.base_url),
            "SANDLOT_OPERATOR_KEY": keys.first_operator_key(running.key, store.region),
        }
        options = "--allow", "*.A.test", "--allow", "@code", "--public-ports=80", "--json"
        shown = json.loads(await sandlot_admin(environ, "tenant", "ceiling", "acme", *options))
        assert shown == (await api.get("/v1/ceiling")).json()
        for box in (awake, asleep):
            await until(partial(has, api, box, NARROWED))
        enforced = [each.network for each in running.worker.orders if each.sandbox_id == awake]
        assert enforced[-1] == NetworkPolicy("allowlist", ("*.a.test", "@code"))
        assert await has(api, asleep, {"state": "suspended"})

        await requests_beyond_it_are_refused(api, awake)
        await e2b_defaults_are_narrowed(api)

        listed = await create(api, {"network": {"allow": ["@more", "git.test:443"]}})
        await operator.put("/host-lists/more", json={"entries": ["x.a.test", "b.test"]})
        within = {"mode": "allowlist", "allow": ["git.test:443", "x.a.test"]}
        await until(partial(has, api, listed, {"network": within}))
        assert await has(api, theirs, OPEN, headers=free)

        path = "/tenants/acme/ceiling"
        for bad in (None, {"allow": ["a.test"]}, {"mode": "allowlist", "allow": ["@none"]}):
            refused(await operator.put(path, json=bad), 400, "invalid_request")
        await operator.put(path, json={})
        assert await has(api, await create(api, OPEN), OPEN)
        changes = (await api.get("/v1/events?type=ceiling.changed")).json()["items"]
        assert [each["data"]["ceiling"]["mode"] for each in changes] == ["allowlist", "public"]


async def requests_beyond_it_are_refused(api, box):
    path = f"/v1/sandboxes/{box}"
    policies = {"mode": "public"}, {"allow": ["a.test"]}, {"passthrough": ["git.test:22"]}
    requests = [
        *(("PUT", f"{path}/network", each) for each in policies),
        *(("PATCH", path, {"public_ports": each}) for each in ([0], [80, 81])),
        ("POST", "/v1/templates/t/builds", {"image": "base", "network": policies[0]}),
        *(
            ("POST", target, {field: value})
            for target in ("/v1/sandboxes", f"{path}/fork")
            for field, value in OPEN.items()
        ),
    ]
    for method, target, body in requests:
        answer = await api.request(method, target, json=body)
        refused(answer, 403, "permission_denied")
        assert "beyond the ceiling" in answer.json()["detail"]


async def e2b_defaults_are_narrowed(api):
    box = (await api.post("/sandboxes", json={"templateID": "base"})).json()["sandboxID"]
    assert await has(api, box, NARROWED)
    assert (await api.put(f"/sandboxes/{box}/network", json={})).is_success
    assert await has(api, box, NARROWED)
    asked = {"allowOut": ["b.test"], "denyOut": ["0.0.0.0/0"]}
    answer = await api.post("/sandboxes", json={"templateID": "base", "network": asked})
    assert "beyond the ceiling" in answer.text


async def test_a_build_beyond_a_new_ceiling_is_canceled(region, store):
    async with region(slots=1) as running:
        await create(running.api, {})  # It takes the only slot, so the build waits.
        body = {"image": "base", "network": {"mode": "public"}}
        build = (await running.api.post("/v1/templates/t/builds", json=body)).json()
        await ceilings.put(store, running.tenant_id, Ceiling(mode="none"), None)
        ended = (await running.api.get(f"/v1/operations/{build['id']}?wait=100")).json()
        assert ended["state"] == "canceled"
        assert "beyond the ceiling" in ended["error"]["message"]
