"""Waits and streams end with their connections, and a tenant has only so many."""

import asyncio
import logging
from contextlib import AsyncExitStack

import pytest

from sandlot_api.http import open_requests
from sandlot_shared.store.config import tenants
from sandlot_shared.store.projections import sandboxes
from tests.api_fixtures import refused
from tests.vm_fixtures import eventually

STREAM = "Accept: text/event-stream"
NEVER = "type=sandbox.paused"


def watchers(api):
    return sum(map(len, api.backend.event_waiters._watchers.values()))


async def hang_up_on(sent, api, waiting_on=None):
    waiting_on = waiting_on or api
    async with api.connection(sent):
        await eventually(lambda: watchers(waiting_on) and api.open_requests)
    for each in (api, waiting_on):
        await eventually(lambda each=each: not watchers(each) and not each.open_requests)


@pytest.fixture(autouse=True)
def no_error_is_logged(caplog):
    yield
    assert [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []


@pytest.mark.parametrize(
    "request_",
    [
        [f"GET /v1/events?wait=3600&{NEVER}"],
        ["GET /v1/events", STREAM],
        ["GET /v1/operations/{id}?wait=3600"],
        ["POST /v1/sandboxes?wait=3600"],
        ["POST /v1/sandboxes/{sandbox_id}/pause?wait=3600"],
    ],
    ids=lambda each: " ".join(each),
)
async def test_a_wait_ends_with_its_connection(api, request_):
    line, *headers = request_
    await hang_up_on(api.head(line.format(**await api.create()), *headers), api)


async def test_so_does_one_with_a_request_pipelined_behind_it(api):
    await hang_up_on(api.head(f"GET /v1/events?wait=3600&{NEVER}") * 2, api)


@pytest.mark.parametrize(("headers", "left"), [([], []), (["Idempotency-Key: k"], ["creating"])])
async def test_an_abandoned_create_of_e2bs_is_deleted_unless_it_can_be_repeated(api, headers, left):
    body = b'{"templateID": "base", "metadata": {"by": "e2b%d"}}' % len(headers)
    await hang_up_on(
        api.head("POST /sandboxes", f"Content-Length: {len(body)}", *headers) + body, api
    )
    store, wanted = api.backend.store, {"by": f"e2b{len(headers)}"}
    found = await sandboxes.search(store, api.tenant_id, limit=9, metadata=wanted)
    assert [each.state for each in found if not each.ending] == left


@pytest.mark.parametrize(
    "request_",
    [
        ["GET /v1/operations/{id}?wait=3600"],
        ["POST /v1/sandboxes/{sandbox_id}/pause?wait=3600"],
        ["GET /v1/events?regions=all&type=sandbox.paused", STREAM],
    ],
    ids=lambda each: each[0],
)
async def test_a_wait_in_another_region_ends_too(regions, request_, monkeypatch):
    monkeypatch.setattr("sandlot_api.regions.fanout._LONG_POLL_S", 3600)
    (near, far), (line, *headers) = regions, request_
    await hang_up_on(near.head(line.format(**await far.create()), *headers), near, far)


async def test_a_tenant_at_its_limit_stops_no_other(api, monkeypatch):
    monkeypatch.setattr(open_requests, "MAX_OPEN_REQUESTS", 20)
    store, poll = api.backend.store, api.head(f"GET /v1/events?wait=3600&{NEVER}")
    other = await tenants.issue_key(store, await tenants.ensure_tenant(store, "other"))
    async with AsyncExitStack() as opened:
        for _ in range(20):
            await opened.enter_async_context(api.connection(poll))
        await eventually(lambda: api.open_requests == 20)
        refused(await api.http.get("/v1/sandboxes"), 429, "rate_limited", "20 open requests")
        assert (await api.http.get("/v2/sandboxes")).status_code == 429
        headers = {"Authorization": f"Bearer {other.key}"}
        assert (await api.http.get("/v1/sandboxes", headers=headers)).status_code == 200
    await eventually(lambda: not api.open_requests)
    assert (await api.http.get("/v1/sandboxes")).status_code == 200


async def test_the_visitors_of_its_ports_cannot_lock_a_tenant_out(api, monkeypatch):
    host = {"Host": f"80-{(await api.create(public_ports=[80]))['sandbox_id']}.localhost"}
    refused(await api.http.get("/", headers=host), 502, "port_unreachable")
    load = api.backend.visitor_loads[api.tenant_id]
    monkeypatch.setattr(load, "requests", open_requests.MAX_OPEN_REQUESTS)
    refused(await api.http.get("/", headers=host), 429, "rate_limited")
    assert (await api.http.get("/v1/sandboxes")).status_code == 200


async def test_an_upload_for_a_queued_build_ends_with_its_connection(api):
    body = {"dockerfile": "FROM base\nCOPY a /a", "upload": "context"}
    build = (await api.http.post("/v1/templates/t/builds", json=body)).json()
    head = api.head(f"PUT /v1/operations/{build['id']}/upload", "Content-Length: 1024")
    await eventually(lambda: not api.open_requests)
    async with api.connection(head):
        await eventually(lambda: api.open_requests)
    await eventually(lambda: not api.open_requests)


async def test_the_bodies_of_a_tenants_open_requests_have_a_limit(api, monkeypatch):
    monkeypatch.setattr(open_requests, "MAX_BUFFERED_BYTES", 1_000_000)
    load, body = api.backend.loads[api.tenant_id], b"{}".ljust(600_000)
    head = api.head("POST /v1/sandboxes?wait=3600", f"Content-Length: {len(body)}")
    async with api.connection(head + body):
        await eventually(lambda: load.buffered_bytes == len(body))
        refused(await api.http.post("/v1/sandboxes", content=body), 429, "rate_limited", "bytes")
    await eventually(lambda: not load.buffered_bytes)
    assert (await api.http.post("/v1/sandboxes", content=body)).status_code == 202


async def test_an_event_that_wakes_many_polls_reaches_all(api):
    await api.number_events()
    query = {"wait": 3600, **(await api.http.get("/v1/events/cursor")).json()}
    polls = asyncio.gather(*(api.http.get("/v1/events", params=query) for _ in range(30)))
    await eventually(lambda: watchers(api) == 30)
    created = await api.create()
    await api.number_events()
    api.backend.event_waiters._wake_all()
    assert {each.json()["items"][0]["subject"] for each in await polls} == {created["sandbox_id"]}
