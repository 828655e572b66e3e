"""Sends an HTTP request to another region's api over the bus, and serves such requests."""

from typing import Any

import httpx
import msgspec

from sandlot_api.regions.peers import PART_BYTES, Peers
from sandlot_shared.protocol import wire

MAX_BODY_BYTES = PART_BYTES - 128 * 1024
# The key in an ASGI scope for the regions through which a request has come.
VIA = "sandlot.via"
HOME_HEADER = wire.HOME_HEADER.lower().encode()
# Tells a region on what terms it is sent a create.
TERMS_HEADER = b"sandlot-terms"

_TOPIC = "http"
_REQUEST_HEADERS = (
    *(b"authorization", b"idempotency-key", b"last-event-id", b"traceparent"),
    TERMS_HEADER,
)
_ANSWER_HEADERS = (
    *(b"content-type", b"location", b"retry-after", b"www-authenticate", b"allow"),
    HOME_HEADER,
)


class Request(msgspec.Struct):
    method: str
    target: bytes
    headers: list[tuple[bytes, bytes]]
    body: bytes = b""
    via: list[str] = []


class Answer(msgspec.Struct):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


async def send(peers: Peers, region: str, request: Request) -> Answer:
    request.headers = [each for each in request.headers if each[0] in _REQUEST_HEADERS]
    answer = await peers.ask(region, _TOPIC, msgspec.msgpack.encode(request))
    return msgspec.msgpack.decode(answer, type=Answer)


def serve(peers: Peers, app: Any) -> None:
    async def answer(question: bytes) -> bytes:
        request = msgspec.msgpack.decode(question, type=Request)

        async def from_peer(scope: Any, receive: Any, send: Any) -> None:
            await app(scope | {VIA: request.via}, receive, send)

        transport = httpx.ASGITransport(from_peer)
        url = httpx.URL(scheme="http", host="peer", raw_path=request.target)
        response = await transport.handle_async_request(
            httpx.Request(request.method, url, headers=request.headers, content=request.body)
        )
        headers = [each for each in response.headers.raw if each[0].lower() in _ANSWER_HEADERS]
        return msgspec.msgpack.encode(Answer(response.status_code, headers, await response.aread()))

    peers.handlers[_TOPIC] = answer
