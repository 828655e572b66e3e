"""Server-sent events that carry on where a broken connection left off."""

import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace

import httpx
from httpx_sse import ServerSentEvent

from sandlot._http.call import Call
from sandlot._http.session import Session, address_of, decode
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
        response, events = self._open or await self._connect()
        address = address_of(response)
        try:
            with self._session.connection_errors(address):
                async for event in events:
                    if event.event == "error":
                        problem = decode(event.data, Problem)
                        raise api_error(problem.detail, problem.code, problem.status)
                    # The parser makes an empty event of a keep-alive.
                    if event.data:
                        return event
                    self._last_id = event.id or self._last_id
            raise ConnectionFailedError(f"the stream from {address.url} ended early")
        except SandlotError:
            if time.monotonic() - self._opened_at > _HEALTHY_AFTER_S:
                self._retry_window.end()
            await self.close()
            raise

    async def _connect(self) -> tuple[httpx.Response, AsyncGenerator[ServerSentEvent, None]]:
        headers = {**self.call.headers, "Accept": "text/event-stream"}
        if self._last_id:
            headers["Last-Event-ID"] = self._last_id
        response = await self._session.open(replace(self.call, headers=headers))
        events = self._session.transport.events(response)
        self._open, self._opened_at = (response, events), time.monotonic()
        if "text/event-stream" not in response.headers.get("content-type", ""):
            await self.close()
            raise ProtocolError(f"{address_of(response).url} did not answer with an event stream")
        return response, events
