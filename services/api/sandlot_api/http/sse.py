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
from litestar.types import Receive, Scope, Send

from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.open_requests import OpenRequest, open_request_of
from sandlot_api.http.problems import problem_of
from sandlot_shared.runtime.background import abandon

MEDIA_TYPE = "text/event-stream"
# Shorter than the idle timeout of common proxies.
_KEEP_ALIVE_S = 15
KEEP_ALIVE = b":\n\n"
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

Frames = AsyncGenerator[bytes, None]


class Last(bytes):
    """The last frame. The response ends in the same write."""


def wanted(request: HttpRequest) -> bool:
    return MEDIA_TYPE in request.headers.get("accept", "")


def frame(name: str, data: object, event_id: str | None = None) -> bytes:
    head = f"event: {name}\n" if event_id is None else f"id: {event_id}\nevent: {name}\n"
    return b"%bdata: %b\n\n" % (head.encode(), msgspec.json.encode(data))


def bookmark(event_id: str) -> bytes:
    """A frame that moves the client's `Last-Event-ID` without sending an event."""
    return f"id: {event_id}\n\n".encode()


def respond(frames: Frames) -> Response[Any]:
    return _EventStreamResponse(frames)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class _EventStreamResponse(Response[Any]):
    def to_asgi_response(self, *_: Any, **__: Any) -> ASGIResponse:
        return _EventStreamSender(self.content)


class _EventStreamSender(ASGIStreamingResponse):
    """Sends the frames.

    Litestar's own streaming response would end the body only after the frames' generator has
    cleaned up.
    """

    def __init__(self, frames: Frames) -> None:
        super().__init__(iterator=frames, status_code=200, media_type=MEDIA_TYPE, headers=_HEADERS)
        self._frames = frames
        self._send_lock = asyncio.Lock()
        self._has_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.start_response(send)
        sending = asyncio.create_task(self._send_all(open_request_of(scope), send))
        ends = sending, asyncio.create_task(_wait_for_disconnect(receive))
        try:
            wait = partial(asyncio.wait, ends, return_when=asyncio.FIRST_COMPLETED)
            while not (done := (await wait(timeout=_KEEP_ALIVE_S))[0]):
                await self._send(send, KEEP_ALIVE)
            # The server reports a hangup after the last frame, but the generator must still finish
            # its cleanup.
            if sending in done or self._has_ended:
                await sending
        finally:
            for each in ends:
                abandon(each)

    async def _send_all(self, request: OpenRequest, send: Send) -> None:
        """The status has been sent already, so an error is sent as a last event."""
        async with aclosing(self._frames):
            while not self._has_ended:
                try:
                    async with request.until_revoked():
                        chunk = await anext(self._frames, Last())
                except Exception as error:
                    chunk = Last(frame("error", problem_of(error)))
                await self._send(send, chunk)

    async def _send(self, send: Send, chunk: bytes) -> None:
        async with self._send_lock:
            if not self._has_ended:
                self._has_ended = isinstance(chunk, Last)
                more = not self._has_ended
                await send({"type": "http.response.body", "body": bytes(chunk), "more_body": more})
