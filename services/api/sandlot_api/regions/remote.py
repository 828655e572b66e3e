"""Sends an HTTP request to another region's api over the bus, and serves such requests."""

from typing import Any

import httpx
import msgspec

from sandlot_api.regions.peers import Peers

_TOPIC = "http"
_REQUEST_HEADERS = (b"authorization", b"idempotency-key", b"last-event-id", b"traceparent")
_ANSWER_HEADERS = (b"content-type", b"location", b"retry-after", b"www-authenticate", b"allow")


class Request(msgspec.Struct):
    method: str
    target: bytes
    headers: list[tuple[bytes, bytes]]
    body: bytes = b""


class Answer(msgspec.Struct):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


async def send(peers: Peers, region: str, request: Request) -> Answer:
    request.headers = [each for each in request.headers if each[0] in _REQUEST_HEADERS]
    answer = await peers.ask(region, _TOPIC, msgspec.msgpack.encode(request))
    return msgspec.msgpack.decode(answer, type=Answer)


def serve(peers: Peers, app: Any) -> None:
    transport = httpx.ASGITransport(app)

    async def answer(question: bytes) -> bytes:
        request = msgspec.msgpack.decode(question, type=Request)
        url = httpx.URL(scheme="http", host="peer", raw_path=request.target)
        response = await transport.handle_async_request(
            httpx.Request(request.method, url, headers=request.headers, content=request.body)
        )
        headers = [each for each in response.headers.raw if each[0].lower() in _ANSWER_HEADERS]
        return msgspec.msgpack.encode(Answer(response.status_code, headers, await response.aread()))

    peers.handlers[_TOPIC] = answer
