"""Every event that a call caused names its key, and no other event names one."""

import json

from sandlot_shared.domain.commands import Lose
from sandlot_shared.store.config import tenants
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import writes
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from tests.bus.conftest import until


class Key:
    def __init__(self, api, issued):
        self.id, self._api = issued.id, api
        self.headers = {"Authorization": f"Bearer {issued.key}", "X-API-Key": issued.key}

    async def __call__(self, method, path, body=None, **params):
        answer = await self._api.request(
            method, path, json=body, params=params, headers=self.headers
        )
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    async def operate(self, method, path, body=None):
        operation = await self(method, f"/v1/{path}", body, wait=60)
        assert operation["state"] == "succeeded"
        return operation

    async def events(self, **params):
        return (await self("GET", "/v1/events", limit=1000, **params))["items"]


async def new_keys(store, running, tenant_id, count):
    return [Key(running.api, await tenants.issue_key(store, tenant_id)) for _ in range(count)]


def actors(events):
    return {each["actor"] for each in events}


async def test_what_follows_from_a_call_names_its_key(region, store):
    async with region() as running:
        ann, bob = await new_keys(store, running, running.tenant_id, 2)

        async def caused_by(key, call):
            cursor = (await key("GET", "/v1/events/cursor"))["cursor"]
            result = await call
            found = await key.events(cursor=cursor)
            assert actors(found) == {key.id}, [(e["type"], e["actor"]) for e in found]
            assert not any("actor" in each["data"] for each in found)
            return result, {each["type"] for each in found}

        created, types = await caused_by(ann, ann.operate("POST", "sandboxes", {}))
        assert {"sandbox.requested", "sandbox.placed", "sandbox.created"} < types
        box = f"sandboxes/{created['target_id']}"
        _, types = await caused_by(bob, bob.operate("POST", f"{box}/snapshots", {}))
        assert "snapshot.created" in types
        _, types = await caused_by(bob, bob.operate("POST", f"{box}/fork", {"count": 2}))
        assert "sandbox.created" in types
        build = {"sandbox_id": created["target_id"]}
        _, types = await caused_by(bob, bob.operate("POST", "templates/app/builds", build))
        assert {"sandbox.captured", "template.version_added"} < types
        await caused_by(ann, ann("DELETE", "/v1/templates/app"))
        await caused_by(ann, ann("PATCH", f"/v1/{box}", {"metadata": {"a": "b"}}))
        await caused_by(bob, bob("POST", f"/{box}/timeout", {"timeout": 600}))
        await caused_by(ann, ann("POST", f"/{box}/pause", {}))

        timed = await ann.operate("POST", "sandboxes", {"timeout_s": 1, "on_timeout": "delete"})
        wanted = {"sandbox_id": timed["target_id"], "type": "sandbox.deleted"}
        assert actors(await until(lambda: ann.events(**wanted))) == {None}

        everything = await ann.events()
        assert await ann.events(actor=bob.id) == [e for e in everything if e["actor"] == bob.id]
        (eve,) = await new_keys(store, running, await tenants.ensure_tenant(store, "other"), 1)
        assert await eve.events(actor=bob.id) == []


async def test_a_cancel_and_a_failover_are_not_the_requesters(region, store):
    async with region(slots=1) as running:
        ann, bob = await new_keys(store, running, running.tenant_id, 2)
        first = (await bob.operate("POST", "sandboxes", {}))["target_id"]
        canceled, queued = [await ann("POST", "/v1/sandboxes", {}) for _ in range(2)]
        await bob("POST", f"/v1/operations/{canceled['id']}/cancel")
        assert [(e["type"], e["actor"]) for e in await ann.events(operation_id=canceled["id"])] == [
            ("sandbox.requested", ann.id),
            ("operation.requested", ann.id),
            ("sandbox.deleted", bob.id),
            ("operation.canceled", bob.id),
        ]

        await writes.rebuild(store)
        await bob.operate("DELETE", f"sandboxes/{first}")
        await ann.operate("GET", f"operations/{queued['id']}")
        assert actors(await ann.events(operation_id=queued["id"])) == {ann.id}

        change = await append(store, SANDBOXES, queued["target_id"], Lose("w", queued["id"] + "x"))
        assert ([each.type for each in change.events], change.actors) == (
            ["sandbox.failed"],
            [None],
        )


async def test_configuration_is_history_without_its_secrets(region, store):
    async with region(webhook_private_cidrs="127.0.0.0/8") as running:
        (ann,) = await new_keys(store, running, running.tenant_id, 1)
        (eve,) = await new_keys(store, running, await tenants.ensure_tenant(store, "other"), 1)
        cursor = (await ann("GET", "/v1/events/cursor"))["cursor"]
        headers, params = ann.headers | {"Accept": "text/event-stream"}, {"actor": ann.id}
        async with running.api.stream("GET", "/v1/events", headers=headers, params=params) as live:
            await ann("PUT", "/v1/secrets/token", {"value": "hunter2"})
            line = await anext(e async for e in live.aiter_lines() if e.startswith("data:"))
        hook = {"url": "http://127.0.0.1:9/hunter2?key=hunter2", "actor": eve.id}
        made = await ann("PUT", "/v1/webhooks/hook", hook)
        assert made["actor"] == eve.id
        await ann("POST", "/v1/webhooks/hook/replay", {})
        await ann("DELETE", "/v1/webhooks/hook")
        await ann("DELETE", "/v1/secrets/token")
        again = await running.api.delete("/v1/secrets/token")
        assert again.status_code == 404

        found = await ann.events(cursor=cursor)
        assert [(each["type"], each["data"]) for each in found] == [
            ("secret.set", {"name": "token"}),
            ("webhook.set", {"name": "hook", "origin": "http://127.0.0.1:9", "types": []}),
            ("webhook.replayed", {"name": "hook"}),
            ("webhook.deleted", {"name": "hook"}),
            ("secret.deleted", {"name": "token"}),
        ]
        assert actors(found) == {ann.id}
        assert json.loads(line.removeprefix("data:")) == found[0]
        assert await ann.events(target_id=found[0]["targetid"]) == found[:1]
        assert await eve.events(cursor=cursor) == []
        query = "SELECT stream_id FROM events WHERE type = 'worker.joined'"
        (joined,) = await store.pool.fetchrow(query)
        assert await ann.events(target_id=joined) == await ann.events(type="worker.*") == []


async def test_every_transfer_of_a_flood_is_recorded_or_counted(region, store):
    async with region() as running:
        (ann,) = await new_keys(store, running, running.tenant_id, 1)
        box = (await ann.operate("POST", "sandboxes", {}))["target_id"]
        await ann.operate("POST", f"sandboxes/{box}/pause")
        token = (await ann("GET", f"/sandboxes/{box}"))["envdAccessToken"]
        envd = {"X-Access-Token": token, "E2b-Sandbox-Id": box, "E2b-Sandbox-Port": "49983"}
        assert (await running.api.get("/files?path=a", headers=envd)).is_error
        for _ in range(299):
            answer = await running.api.get(f"/v1/sandboxes/{box}/files?path=a", headers=ann.headers)
            assert answer.status_code == 409

        async def all_of_them():
            kept = await ann.events(type="file.transferred")
            dropped = sum(e["data"]["count"] for e in await ann.events(type="activity.dropped"))
            return len(kept) + dropped == 300 and kept

        kept = await until(all_of_them)
        assert {(e["actor"], e["data"]["code"]) for e in kept} == {(ann.id, "wrong_state")}
