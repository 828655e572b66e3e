"""Server-sent events."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from litestar import Response
from litestar.response.base import ASGIResponse
from litestar.response.streaming import ASGIStreamingResponse
from litestar.types import Receive, Send

from sandlot_api.caller import HttpRequest
from sandlot_api.problems import problem_of
from sandlot_shared.background import abandon

MEDIA_TYPE = "text/event-stream"
# Shorter than the idle timeout of common proxies.
_KEEP_ALIVE_S = 15
KEEP_ALIVE = b":\n\n"
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

Frames = AsyncGenerator[bytes, None]


class Last(bytes):
    """A frame that ends the body, in the same write."""


def wanted(request: HttpRequest) -> bool:
    return MEDIA_TYPE in request.headers.get("accept", "")


def frame(name: str, data: object, event_id: str | None = None) -> bytes:
    head = f"event: {name}\n" if event_id is None else f"id: {event_id}\nevent: {name}\n"
    return b"%bdata: %b\n\n" % (head.encode(), msgspec.json.encode(data))


def bookmark(event_id: str) -> bytes:
    """Moves the client's `Last-Event-ID` without an event."""
    return f"id: {event_id}\n\n".encode()


def respond(frames: Frames) -> Response[Any]:
    return _Events(frames)


async def hangup(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class _Events(Response[Any]):
    def to_asgi_response(self, *_: Any, **__: Any) -> ASGIResponse:
        return _Sending(self.content)


class _Sending(ASGIStreamingResponse):
    """Litestar's own ends the body only after the frames' source has tidied up."""

    def __init__(self, frames: Frames) -> None:
        super().__init__(iterator=frames, status_code=200, media_type=MEDIA_TYPE, headers=_HEADERS)
        self._frames = frames
        self._turn = asyncio.Lock()
        self._has_ended = False

    async def send_body(self, send: Send, receive: Receive) -> None:
        sending = asyncio.create_task(self._send_all(send))
        ends = sending, asyncio.create_task(hangup(receive))
        try:
            wait = partial(asyncio.wait, ends, return_when=asyncio.FIRST_COMPLETED)
            while not (done := (await wait(timeout=_KEEP_ALIVE_S))[0]):
                await self._send(send, KEEP_ALIVE)
            # After the last frame the server reports a hangup, but the source must still tidy up.
            if sending in done or self._has_ended:
                await sending
        finally:
            for each in ends:
                abandon(each)

    async def _send_all(self, send: Send) -> None:
        """The status is already sent, so an error becomes a last event."""
        async with aclosing(self._frames):
            while not self._has_ended:
                try:
                    chunk = await anext(self._frames, Last())
                except Exception as error:
                    chunk = Last(frame("error", problem_of(error)))
                await self._send(send, chunk)

    async def _send(self, send: Send, chunk: bytes) -> None:
        async with self._turn:
            if not self._has_ended:
                self._has_ended = isinstance(chunk, Last)
                more = not self._has_ended
                await send({"type": "http.response.body", "body": bytes(chunk), "more_body": more})
