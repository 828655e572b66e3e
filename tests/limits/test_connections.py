"""What a connection may cost the api before it has shown a key."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress

import pytest

from sandlot._http import transport
from sandlot_api.http import inputs, open_requests, server
from tests.limits.conftest import lone_api
from tests.vm_fixtures import eventually

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: api\r\n"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(server, "HEAD_TIMEOUT_S", 0.5)
    monkeypatch.setattr(inputs, "BODY_TIMEOUT_S", 0.5)


async def answer_on(reader):
    async with asyncio.timeout(120):
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        body = await reader.readexactly(int(head.split("content-length: ")[1].split()[0]))
    return int(head.split()[1]), json.loads(body).get("code")


async def assert_closed(reader):
    with suppress(ConnectionError):
        assert await asyncio.wait_for(reader.read(), 120) == b""


async def trickle(writer, piece):
    while not writer.is_closing():
        writer.write(piece)
        await asyncio.sleep(0.05)


async def test_a_header_of_100_mib_is_refused_to_a_client_that_sends_it_all(api):
    async with api.connection(HEALTH + b"X: ") as (reader, writer):
        with suppress(ConnectionError):
            for _ in range(100):
                writer.write(b"x" * 2**20)
                await writer.drain()
        assert await answer_on(reader) == (431, "headers_too_large")


@pytest.mark.parametrize(
    "endless",
    [HEALTH + b"X: " + b"x" * 2**16, HEALTH + b"X: x\r\n" * 2**14, b"GET /" + b"x" * 2**16],
    ids=["value", "count", "url"],
)
async def test_a_head_is_refused_before_its_end(api, endless):
    async with api.connection(endless) as (reader, _):
        assert await answer_on(reader) == (431, "headers_too_large")
        await assert_closed(reader)


async def test_each_request_on_a_connection_may_have_a_head_of_the_limit(api):
    head = (HEALTH + b"X: ").ljust(server.MAX_HEAD_BYTES - 4, b"x") + b"\r\n\r\n"
    async with api.connection(head * 3) as (reader, _):
        assert [await answer_on(reader) for _ in range(3)] == [(200, None)] * 3


@pytest.mark.parametrize("framing", [b"0\r\nX: ", b"1;x="], ids=["trailer", "extension"])
async def test_a_chunked_bodys_framing_has_the_same_limit(api, framing):
    head = api.head("POST /v1/sandboxes", "Transfer-Encoding: chunked")
    async with api.connection(head + framing + b"x" * 2**18) as (reader, _):
        await assert_closed(reader)


async def test_what_is_not_http_gets_a_problem(api):
    async with api.connection(b"\x16\x03\x01\x02\x00") as (reader, _):
        assert await answer_on(reader) == (400, "invalid_request")


async def test_connections_that_send_nothing_are_closed(api, impatient):
    async with AsyncExitStack() as opened:
        for reader, _ in [await opened.enter_async_context(api.connection()) for _ in range(300)]:
            await assert_closed(reader)


@pytest.mark.parametrize("part", ["head", "second head", "body"])
async def test_a_request_that_trickles_is_refused(api, impatient, part):
    begun = {
        "head": HEALTH + b"X:",
        "second head": HEALTH + b"\r\n" + HEALTH + b"X:",
        "body": api.head("POST /v1/sandboxes", "Content-Length: 100000"),
    }
    async with api.connection(begun[part]) as (reader, writer):
        trickling = asyncio.create_task(trickle(writer, b" "))
        if part == "second head":
            assert await answer_on(reader) == (200, None)
        assert await answer_on(reader) == (408, "request_timeout")
        await assert_closed(reader)
        trickling.cancel()


async def test_the_rest_of_a_refused_body_may_not_trickle(api, impatient):
    head = b"POST /v1/sandboxes HTTP/1.1\r\nHost: api\r\nContent-Length: 100000\r\n\r\n"
    async with api.connection(head) as (reader, writer):
        trickling = asyncio.create_task(trickle(writer, b" "))
        assert await answer_on(reader) == (401, "unauthorized")
        await assert_closed(reader)
        trickling.cancel()


async def test_an_upload_that_stays_silent_is_refused(api, monkeypatch):
    monkeypatch.setattr(open_requests, "MAX_UPLOAD_SILENCE_S", 0.2)
    link = (await api.http.get("/templates/t/files/abc")).json()["url"]
    head = api.head(f"PUT {link.removeprefix(api.url)}", "Content-Length: 100000")
    async with api.connection(head + b"x") as (reader, _):
        assert await answer_on(reader) == (408, 408)


async def test_an_idle_connection_outlasts_the_clients_but_not_for_ever(api, monkeypatch):
    assert transport._LIMITS.keepalive_expiry < server.KEEP_ALIVE_S
    async with api.connection(HEALTH + b"\r\n") as (reader, writer):
        assert await answer_on(reader) == (200, None)
        monkeypatch.setattr(server, "HEAD_TIMEOUT_S", 0.1)
        writer.write(HEALTH + b"\r\n")
        assert await answer_on(reader) == (200, None)
        await asyncio.sleep(0.5)
        monkeypatch.setattr(server, "KEEP_ALIVE_S", 0.5)
        writer.write(HEALTH + b"\r\n")
        assert await answer_on(reader) == (200, None)
        # Empty lines begin no request.
        trickling = asyncio.create_task(trickle(writer, b"\r\n"))
        await assert_closed(reader)
        trickling.cancel()


async def test_a_pipeline_has_a_limit(api):
    async with api.connection((HEALTH + b"\r\n") * 1000) as (reader, _):
        await assert_closed(reader)


async def test_idle_connections_make_room_and_a_tenants_wait_stays(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "_MAX_CONNECTIONS", 10)
    async with lone_api(servers, tmp_path) as api, AsyncExitStack() as opened:
        await opened.enter_async_context(
            api.connection(api.head("GET /v1/events?wait=3600&type=sandbox.held"))
        )
        await eventually(lambda: api.open_requests == 1)
        monkeypatch.setattr(server, "HEAD_TIMEOUT_S", 3600)
        idle = [await opened.enter_async_context(api.connection()) for _ in range(30)]
        await assert_closed(idle[0][0])
        async with api.connection(HEALTH + b"\r\n") as (reader, _):
            assert await answer_on(reader) == (200, None)
        assert api.open_requests == 1
