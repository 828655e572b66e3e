"""Server-sent events that carry on where a broken connection left off."""

import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace

import httpx
from httpx_sse import ServerSentEvent

from sandlot._http.call import Call
from sandlot._http.session import Session, decode
from sandlot.errors import ConnectionFailedError, ProtocolError, SandlotError, api_error
from sandlot_shared.protocol.wire import Problem

# A connection that outlived a keep-alive was healthy, even if it carried no event.
_HEALTHY_AFTER_S = 20.0


class EventStream:
    """`call` is used for each reconnection, and the owner may replace it between events."""

    def __init__(self, session: Session, call: Call) -> None:
        self.call = call
        self._session = session
        self._retry_window = session.retry_window()
        self._last_id = ""
        self._opened_at = 0.0
        self._open: tuple[httpx.Response, AsyncGenerator[ServerSentEvent, None]] | None = None

    async def next(self) -> ServerSentEvent:
        event = await self._retry_window.retry(self._next_once)
        if event.id and event.id != self._last_id:
            self._last_id = event.id
            self._retry_window.end()
        return event

    async def finish(self) -> None:
        """Reads past the last event to the body's end, which lets the connection be reused."""
        if self._open:
            with suppress(httpx.RequestError):
                await anext(self._open[1], None)

    async def close(self) -> None:
        if self._open:
            (response, events), self._open = self._open, None
            try:
                await events.aclose()
            finally:
                await self._session.transport.release(response)

    async def _next_once(self) -> ServerSentEvent:
        events = self._open[1] if self._open else await self._connect()
        try:
            with self._session.connection_errors():
                async for event in events:
                    if event.event == "error":
                        problem = decode(event.data, Problem)
                        raise api_error(problem.detail, problem.code, problem.status)
                    # The parser makes an empty event of a keep-alive.
                    if event.data:
                        return event
                    self._last_id = event.id or self._last_id
            raise ConnectionFailedError(f"the stream from {self._session.url} ended early")
        except SandlotError:
            if time.monotonic() - self._opened_at > _HEALTHY_AFTER_S:
                self._retry_window.end()
            await self.close()
            raise

    async def _connect(self) -> AsyncGenerator[ServerSentEvent, None]:
        headers = {**self.call.headers, "Accept": "text/event-stream"}
        if self._last_id:
            headers["Last-Event-ID"] = self._last_id
        response = await self._session.open(replace(self.call, headers=headers))
        events = self._session.transport.events(response)
        self._open, self._opened_at = (response, events), time.monotonic()
        if "text/event-stream" not in response.headers.get("content-type", ""):
            await self.close()
            raise ProtocolError(f"{self._session.url} did not answer with a stream of events")
        return events
