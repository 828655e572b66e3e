"""The tunnel between two real HTTP servers, with a plain ASGI app at its far end."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from sandlot_api.http import server, tls
from sandlot_api.http.asgi import respond
from sandlot_api.http.open_requests import open_request_of
from sandlot_api.regions import tunnel
from sandlot_api.regions.peers import Peers, Unreachable
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.settings import ApiSettings
from tests.bus.conftest import until
from tests.certificates import PrivateCa
from tests.limits.conftest import key_file
from tests.regions.link import Link
from tests.support import DIRECT

MIB = 2**20
# Far more than the sockets on the way can hold.
ENDLESS_BYTES = 512 * MIB


class FarApp:
    def __init__(self):
        self.begun, self.ended, self.uploads, self.sent_bytes = [], [], [], 0

    async def __call__(self, scope, receive, send):
        self.begun.append(scope["path"])
        try:
            await getattr(self, scope["path"][1:])(scope, receive, send)
        finally:
            self.ended.append(scope["path"])

    async def echo(self, scope, receive, send):
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            body += (message := await receive()).get("body", b"")
        self.uploads.append(message["type"])
        await respond(scope, send, 201, [(b"x-query", scope["query_string"])], body)

    async def endless(self, scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        while self.sent_bytes < ENDLESS_BYTES:
            await send({"type": "http.response.body", "body": bytes(MIB), "more_body": True})
            self.sent_bytes += MIB

    async def deaf(self, scope, receive, send):
        open_request_of(scope).cancel_on_hangup()
        await asyncio.Event().wait()

    async def refuse(self, scope, receive, send):
        await respond(scope, send, 404, [], b"no")

    async def half(self, scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"half", "more_body": True})
        if scope["query_string"] == b"break":
            await open_request_of(scope).break_off()
        await asyncio.Event().wait()

    async def socket(self, scope, receive, send):
        await receive()
        await send({"type": "websocket.accept", "subprotocol": scope["subprotocols"][0]})
        while (message := await receive())["type"] == "websocket.receive":
            if message.get("text") == "close":
                await send({"type": "websocket.close", "code": 4409})
                return
            await send(message | {"type": "websocket.send"})
        self.uploads.append(message["code"])


@asynccontextmanager
async def serving(app, certificate=None):
    listener = socket.create_server(("127.0.0.1", 0))
    task = asyncio.create_task(server.serve(app, listener, certificate))
    try:
        yield listener.getsockname()[1]
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def peers_of(region, port, key, scheme="http"):
    regions = f"eu={scheme}://127.0.0.1:{port},us={scheme}://127.0.0.1:{port}"
    required = {"nats_url": "", "database_url": "", "encryption_key_file": ""}
    return Peers(ApiSettings(region=region, regions=regions, peer_key_file=key, **required), None)


@pytest.fixture
async def ends(tmp_path):
    async def near(scope, receive, send):
        open_request_of(scope).cancel_on_hangup()
        try:
            await tunnel.relay(both.peers, both.region, scope, receive, send)
        except Unreachable:
            await respond(scope, send, 503, [], b"")

    async with AsyncExitStack() as cleanup:
        enter, key, far = cleanup.enter_async_context, key_file(tmp_path), FarApp()
        port = await enter(
            serving(partial(tunnel.serve, peers_of("us", 1, key), server.tracked(far)))
        )
        link = await enter(Link(port).listening())
        both = SimpleNamespace(
            far=far, link=link, peers=peers_of("eu", link.port, key), region="us"
        )
        both.port = await enter(serving(near))
        url = f"http://127.0.0.1:{both.port}"
        both.http = await enter(httpx.AsyncClient(base_url=url, timeout=120, **DIRECT))
        yield both


async def has(items, item):
    async def is_so():
        return item in items

    await until(is_so)


async def at_rest(read):
    """A count, once it has stopped growing."""
    last = 0
    while not last or last != read():
        last = read()
        await asyncio.sleep(0.5)
    return last


async def test_a_request_crosses_whole_and_unreadable(ends):
    ends.link.is_tapped, body = True, b"a secret body " * 100_000
    answer = await ends.http.put("/echo?secret=%FF", content=body)
    assert (answer.status_code, answer.headers["x-query"]) == (201, "secret=%FF")
    assert answer.content == body
    assert len(ends.link.carried) > 2 * len(body) and b"secret" not in ends.link.carried


async def test_only_the_meant_region_with_the_same_key_serves_it(ends, tmp_path):
    ends.region = "eu"
    assert (await ends.http.get("/echo")).status_code == 503
    ends.region, ends.peers = "us", peers_of("eu", ends.link.port, key_file(tmp_path))
    assert (await ends.http.get("/echo")).status_code == 503
    assert not ends.far.begun


async def test_a_region_with_a_private_certificate_is_reached(ends, tmp_path):
    (authority := PrivateCa(tmp_path)).issue("us.test")
    certificate, key = tls.Certificate(authority.cert_file, authority.key_file), key_file(tmp_path)
    far = partial(tunnel.serve, peers_of("us", 1, key), server.tracked(ends.far))
    async with serving(far, certificate) as port:
        ends.peers = peers_of("eu", port, key, "https")
        assert (await ends.http.put("/echo", content=b"hi")).content == b"hi"


async def test_a_slow_reader_slows_the_sender_and_its_hangup_ends_it(ends):
    async with ends.http.stream("GET", "/endless"):
        assert await at_rest(lambda: ends.far.sent_bytes) < ENDLESS_BYTES / 4
    await has(ends.far.ended, "/endless")
    assert ends.far.sent_bytes < ENDLESS_BYTES


async def test_a_slow_route_slows_the_upload_and_learns_of_a_cut(ends):
    sent = []

    async def endless():
        while len(sent) * MIB < ENDLESS_BYTES:
            sent.append(None)
            yield bytes(MIB)

    upload = asyncio.create_task(ends.http.put("/deaf", content=endless()))
    assert await at_rest(lambda: len(sent)) * MIB < ENDLESS_BYTES / 4
    ends.link.cut()
    await has(ends.far.ended, "/deaf")
    upload.cancel()


async def test_a_refusal_is_heard_while_the_body_is_still_coming(ends):
    answer = await ends.http.put("/refuse", content=bytes(20 * MIB))
    assert (answer.status_code, answer.text) == (404, "no")


async def test_an_upload_that_is_cut_short_does_not_look_whole(ends):
    _, writer = await asyncio.open_connection("127.0.0.1", ends.port)
    writer.write(b"PUT /echo HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n")
    await has(ends.far.begun, "/echo")
    writer.close()
    await has(ends.far.ended, "/echo")
    assert ends.far.uploads == ["http.disconnect"]


@pytest.mark.parametrize("fault", ["break", "cut", "stall"])
async def test_an_answer_that_is_cut_short_does_not_look_whole(ends, fault, monkeypatch):
    if fault == "stall":
        monkeypatch.setattr(tunnel, "_SILENCE_S", 3)
    with pytest.raises(httpx.TransportError):
        async with ends.http.stream("GET", f"/half?{fault}") as answer:
            if fault != "break":
                getattr(ends.link, fault)()
            await answer.aread()


async def test_a_websocket_keeps_its_messages_and_close_codes(ends):
    url, largest = f"ws://127.0.0.1:{ends.port}/socket", bytes(wire.MAX_WEBSOCKET_MESSAGE_BYTES)
    opened = partial(connect, url, subprotocols=["chat"], proxy=None, max_size=None)
    async with opened() as client:
        assert client.subprotocol == "chat"
        for message in "é", b"", largest:
            await client.send(message)
            assert await client.recv() == message
        await client.close(4001)
    await has(ends.far.uploads, 4001)
    for code in 4409, 1011:
        async with opened() as client:
            await client.send("close") if code == 4409 else ends.link.cut()
            with pytest.raises(ConnectionClosed):
                await client.recv()
            assert client.close_code == code
