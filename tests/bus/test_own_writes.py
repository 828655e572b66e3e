"""A caller finds an accepted operation in every list at once, even while no scheduler runs."""

import asyncio
import json

from sandlot_shared.bus import subjects
from sandlot_shared.store.state import workers
from tests.api_fixtures import WAIT, succeeded
from tests.store.samples import STATUS


async def accepted(api):
    answer = await api.post("/v1/sandboxes", json={"queue_timeout_s": 3600})
    assert answer.status_code == 202, answer.text
    return answer.json()


async def test_each_list_has_a_new_operation_without_a_scheduler(region, store):
    await workers.record_heartbeat(store, "w", STATUS, live=True)
    async with region(services=["api"]) as running:
        api = running.api

        async def get(path, **params):
            return (await api.get(path, params=params)).raise_for_status().json()

        # Each read gets an operation of its own, so that no earlier read has numbered its events.
        operation = await accepted(api)
        assert await get("/v1/operations") == {"items": [operation], "next_cursor": None}

        operation = await accepted(api)
        events = (await get("/v1/events", operation_id=operation["id"]))["items"]
        assert "operation.requested" in [each["type"] for each in events]

        box = (await accepted(api))["sandbox_id"]
        assert (await get(f"/v1/sandboxes/{box}", as_of=f"{box}-2"))["state"] == "creating"

        box = (await accepted(api))["sandbox_id"]
        cursor = (await get("/v1/events/cursor"))["cursor"]
        assert (await get("/v1/events", target_id=box))["items"][-1]["cursor"] == cursor

        await accepted(api)
        await get("/v1/usage")
        assert not await store.pool.fetchval("SELECT count(*) FROM events WHERE position IS NULL")


async def test_subscribers_hear_of_a_new_operation_without_a_scheduler(region, store):
    await workers.record_heartbeat(store, "w", STATUS, live=True)
    async with region(services=["api"]) as running, asyncio.timeout(60):
        api, wanted = running.api, {"type": "operation.requested"}
        poll = asyncio.create_task(api.get("/v1/events", params=wanted | WAIT))
        headers = {"Accept": "text/event-stream"}
        async with api.stream("GET", "/v1/events", params=wanted, headers=headers) as stream:
            frames = (line async for line in stream.aiter_lines() if line.startswith("data:"))
            ids = []
            for _ in range(3):
                ids.append((await accepted(api))["id"])
                event = json.loads((await anext(frames)).removeprefix("data:"))
                assert event["operationid"] == ids[-1]
        assert (await poll).json()["items"][0]["operationid"] == ids[0]


async def test_the_relay_carries_the_requests_of_an_api_that_may_not_publish(
    region, monkeypatch, tmp_path
):
    def without_events(name):
        allowed = of_api(name)
        allowed.publish.remove(subjects.Subjects(name).event())
        return allowed

    of_api = subjects.api_permissions
    monkeypatch.setattr(subjects, "api_permissions", without_events)
    async with region() as running:
        succeeded(await running.api.post("/v1/sandboxes", params=WAIT))
    assert "permissions violation" in (tmp_path / "api.log").read_text()
