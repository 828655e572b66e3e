"""How a stream of server-sent events is kept alive, and how it ends."""

import asyncio

import pytest

from sandlot_api.http import sse
from sandlot_shared.domain.errors import Code, RequestError


class Exchange:
    """The server's side of one request, whose frames are fed through a queue."""

    def __init__(self):
        self.frames, self.sent, self.received = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()
        self.closed = asyncio.Event()
        response = sse.respond(self._source()).to_asgi_response()
        self.serving = asyncio.create_task(response({}, self.received.get, self._send))

    async def body(self):
        message = await self.sent.get()
        return message["body"], message["more_body"]

    async def _send(self, message):
        if message["type"] == "http.response.start":
            self.start = message
            return
        self.sent.put_nowait(message)
        if not message["more_body"]:  # As uvicorn does.
            self.received.put_nowait({"type": "http.disconnect"})

    async def _source(self):
        try:
            while (frame := await self.frames.get()) is not None:
                if isinstance(frame, Exception):
                    raise frame
                yield frame
        finally:
            await asyncio.sleep(0.01)
            self.closed.set()


@pytest.mark.parametrize(
    ("ending", "last"),
    [
        (None, b""),
        (sse.Last(b"exit"), b"exit"),
        (RequestError(Code.UNAVAILABLE, "gone"), b"event: error"),
    ],
)
async def test_the_last_frame_ends_the_body_and_closes_the_source(ending, last):
    exchange = Exchange()
    for frame in (b"first", ending, b"too late"):
        exchange.frames.put_nowait(frame)
    await exchange.serving
    assert exchange.start["status"] == 200
    assert dict(exchange.start["headers"])[b"content-type"].startswith(b"text/event-stream")
    assert await exchange.body() == (b"first", True)
    body, more = await exchange.body()
    assert (body.partition(b"\n")[0], more) == (last, False)
    assert exchange.sent.empty()
    assert exchange.closed.is_set()


async def test_a_silent_stream_is_kept_alive_until_its_client_goes(monkeypatch):
    monkeypatch.setattr(sse, "_KEEP_ALIVE_S", 0.01)
    exchange = Exchange()
    async with asyncio.timeout(60):
        assert [await exchange.body() for _ in range(2)] == [(sse.KEEP_ALIVE, True)] * 2
        exchange.received.put_nowait({"type": "http.disconnect"})
        await exchange.serving
        await exchange.closed.wait()
