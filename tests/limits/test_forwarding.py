"""Calls through another region's api, and the questions on the bus that carry them."""

import asyncio
import time
import uuid
from itertools import cycle
from types import SimpleNamespace

import pytest

from sandlot_api.regions import peers
from tests.api_fixtures import refused


@pytest.fixture
async def build(regions):
    """In the far region. It stays queued, since there is no scheduler."""
    _, far = regions
    body = {"dockerfile": "FROM base\nCOPY a a", "upload": "context"}
    answer = await far.http.post(f"/v1/templates/{uuid.uuid4().hex}/builds", json=body)
    operation = answer.raise_for_status().json()
    assert operation["target_id"].startswith("tp") and operation["sandbox_id"] is None
    return operation


async def items(api, path, **filters):
    return (await api.http.get(path, params=filters)).raise_for_status().json()["items"]


async def test_a_list_is_answered_by_the_region_of_its_target(regions, build):
    near, _ = regions
    assert await items(near, "/v1/operations", target_id=build["target_id"]) == [build]
    events = await items(near, "/v1/events", target_id=build["target_id"])
    assert [each["type"] for each in events] == ["template.created", "operation.requested"]
    assert await items(near, "/v1/operations", kind="build") == []


async def test_the_events_of_all_regions_include_a_templates(regions, build):
    events = await items(regions[0], "/v1/events", regions="all", type="template.*")
    assert build["target_id"] in [each["targetid"] for each in events]


async def test_a_cancel_is_forwarded(regions, build):
    (near, far), path = regions, f"/v1/operations/{build['id']}"
    canceled = (await near.http.post(f"{path}/cancel")).raise_for_status().json()
    assert canceled["state"] == "canceled"
    assert (await far.http.get(path)).json() == canceled


async def test_a_stream_says_which_region_it_cannot_reach(regions, build):
    near, far = regions
    upload = await near.http.put(f"/v1/operations/{build['id']}/upload", content=b"")
    refused(upload, 503, "unavailable", far.backend.store.region)


def set_clock(monkeypatch, offsets_s):
    def skewed():
        return time.time() + next(offsets_s)

    monkeypatch.setattr(peers, "time", SimpleNamespace(time=skewed, monotonic=time.monotonic))


async def test_regions_talk_whatever_their_clocks_say(regions, build, monkeypatch):
    set_clock(monkeypatch, cycle([0, 3600, -86400 * 400, 301, -7]))
    for _ in range(5):
        assert (await regions[0].http.get(f"/v1/operations/{build['id']}")).json() == build


async def test_a_question_that_comes_late_is_not_acted_on(regions, monkeypatch):
    near, far = (each.backend for each in regions)
    asked, sent, publish = [], [], near.bus.client.publish

    async def note(body):
        asked.append(body)
        return b""

    async def hold_up(subject, payload, reply=""):
        sent.append((subject, payload, reply))

    far.peers.handlers["note"] = note
    with monkeypatch.context() as patched:
        set_clock(patched, cycle([-60]))
        patched.setattr(near.bus.client, "publish", hold_up)
        asking = asyncio.create_task(near.peers.ask(far.store.region, "note", b"late"))
        await asyncio.sleep(0)
        asking.cancel()
    await publish(*sent[-1])
    await near.peers.ask(far.store.region, "note", b"in time")
    await near.peers.ask(far.store.region, "note", b"and again")
    assert asked == [b"in time", b"and again"]
