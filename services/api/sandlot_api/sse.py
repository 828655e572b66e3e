"""Server-sent events."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from litestar import Response
from litestar.response import Stream

from sandlot_api.caller import HttpRequest
from sandlot_api.problems import problem_of

MEDIA_TYPE = "text/event-stream"
# Shorter than the idle timeout of common proxies.
_KEEP_ALIVE_S = 15
KEEP_ALIVE = b":\n\n"


def wanted(request: HttpRequest) -> bool:
    return MEDIA_TYPE in request.headers.get("accept", "")


def frame(name: str, data: object, event_id: str | None = None) -> bytes:
    head = f"event: {name}\n" if event_id is None else f"id: {event_id}\nevent: {name}\n"
    return b"%bdata: %b\n\n" % (head.encode(), msgspec.json.encode(data))


def bookmark(event_id: str) -> bytes:
    """Moves the client's `Last-Event-ID` without an event."""
    return f"id: {event_id}\n\n".encode()


def respond(frames: AsyncGenerator[bytes, None]) -> Response[Any]:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Stream(_kept_alive(frames), status_code=200, media_type=MEDIA_TYPE, headers=headers)


async def _kept_alive(frames: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """The status is already sent, so an error becomes a last event."""
    while True:
        upcoming = asyncio.ensure_future(anext(frames, None))
        try:
            while not (await asyncio.wait([upcoming], timeout=_KEEP_ALIVE_S))[0]:
                yield KEEP_ALIVE
            chunk = upcoming.result()
        except Exception as error:
            yield frame("error", problem_of(error))
            return
        finally:
            upcoming.cancel()
        if chunk is None:
            return
        yield chunk
