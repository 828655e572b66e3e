"""Ties each request to its connection, and limits the resources of a tenant's open requests."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from sandlot_shared.domain.errors import Code, RequestError

# Each request takes up to two of the 65,536 file descriptors that an api is given.
MAX_OPEN_REQUESTS = 10_000
MAX_BUFFERED_BYTES = 1024**3
# Generous, because an upload may come from a pipe whose producer is silent for a long time.
MAX_UPLOAD_SILENCE_S = 3600

_KEY = "open_request"
_LARGE_ANSWER_BYTES = 256 * 1024


class ClientGone(RequestError):
    """The client has hung up, so nobody will read this error."""

    def __init__(self) -> None:
        super().__init__(Code.UNAVAILABLE, "the client has gone")


@dataclass
class TenantLoad:
    """What one tenant's open requests use in this process."""

    requests: int = 0
    buffered_bytes: int = 0


TenantLoads = defaultdict[str, TenantLoad]


class OpenRequest:
    """Tracks one request, and ends it when its client hangs up or its key stops working.

    Either cancels a GET or HEAD at once. Any other request runs on until it waits inside
    `while_connected`, so a change that takes several steps is never left half done.
    """

    def __init__(self) -> None:
        self.load: TenantLoad | None = None
        self._buffered_bytes = 0
        self._is_gone = False
        self._waits: set[asyncio.Timeout] = set()
        self._task: asyncio.Task[Any] | None = None
        self._is_cancelable = False
        self._reads: set[asyncio.Timeout] = set()
        self._streams: set[asyncio.Timeout] = set()
        self.revocation: RequestError | None = None
        self.has_begun_answer = False
        self.reset_connection: Callable[[], None] | None = None

    @property
    def is_open(self) -> bool:
        return self._task is not None

    @property
    def is_gone(self) -> bool:
        return self._is_gone

    def admit(self, load: TenantLoad) -> None:
        """Counts the request against the tenant's limits until it ends.

        Repeated calls count once.
        """
        if self.load or not self._task:
            return
        if load.requests >= MAX_OPEN_REQUESTS:
            why = f"the tenant's limit is {MAX_OPEN_REQUESTS} open requests, waits and streams"
            raise RequestError(Code.RATE_LIMITED, why)
        _check_buffers(load)
        self.load = load
        load.requests += 1

    def buffer(self, size_bytes: int) -> None:
        """Counts buffered bytes of the body until the request ends.

        A negative size releases them.
        """
        if self.load:
            self._count(size_bytes)
            _check_buffers(self.load)

    def cancel_on_hangup(self) -> None:
        self._is_cancelable = True
        if self._is_gone:
            raise ClientGone

    def hang_up(self) -> None:
        if self._is_gone:
            return
        self._is_gone = True
        if self._is_cancelable and self._task:
            self._task.cancel()
            return
        _interrupt(self._waits)

    async def break_off(self) -> None:
        """Never returns: the server resets the connection in the middle of the answer."""
        assert self.reset_connection is not None
        self.cancel_on_hangup()
        self.reset_connection()
        await asyncio.Event().wait()

    def revoke(self, error: RequestError) -> None:
        """Ends the request with this error. Call it again for as long as the request is open.

        A stream first gets the chance to send the error. If its client does not read, the next call
        cancels it.
        """
        self.revocation = error
        if self._streams:
            _interrupt(self._streams)
        elif self._task and (self._is_cancelable or self.has_begun_answer):
            self._task.cancel()
        else:
            _interrupt(self._waits | self._reads)

    def until_revoked(self) -> AbstractAsyncContextManager[None]:
        """For a stream that can tell its client of an error. Raises that of `revoke`."""
        return self._interruptible(self._streams)

    def while_connected(self) -> AbstractAsyncContextManager[None]:
        """Raises `ClientGone` once the client has hung up, or the error of `revoke`."""
        if self._is_gone:
            raise ClientGone
        return self._interruptible(self._waits)

    async def run(self, app: Any, scope: Any, receive: Any, send: Any) -> None:
        if self._is_gone:
            return
        self._task = asyncio.current_task()
        self._is_cancelable = scope.get("method") in ("GET", "HEAD")
        has_more_body = scope["type"] == "http"

        async def receive_in_time() -> Any:
            nonlocal has_more_body
            if not has_more_body:
                return await receive()
            try:
                async with self._interruptible(self._reads, MAX_UPLOAD_SILENCE_S):
                    message = await receive()
            except TimeoutError:
                why = f"nothing of the body has come for {MAX_UPLOAD_SILENCE_S} s"
                raise RequestError(Code.REQUEST_TIMEOUT, why) from None
            has_more_body = message.get("more_body", False)
            return message

        async def send_counted(message: Any) -> None:
            self.has_begun_answer = True
            size_bytes = len(message.get("body", b""))
            if size_bytes < _LARGE_ANSWER_BYTES or message.get("more_body") or not self.load:
                await send(message)
                return
            # The server buffers a whole response body. Sending the empty last part waits until the
            # client has read it, so the bytes stay counted until then.
            self._count(size_bytes)
            await send(message | {"more_body": True})
            await send({"type": message["type"]})

        try:
            await app(scope, receive_in_time, send_counted)
        except asyncio.CancelledError:
            if not (self._is_gone or self.revocation):
                raise
        finally:
            self._task = None
            if load := self.load:
                load.requests -= 1
                load.buffered_bytes -= self._buffered_bytes
                self.load = None

    @asynccontextmanager
    async def _interruptible(
        self, waits: set[asyncio.Timeout], timeout_s: float | None = None
    ) -> AsyncIterator[None]:
        if self.revocation:
            raise self.revocation
        try:
            async with asyncio.timeout(timeout_s) as wait:
                waits.add(wait)
                try:
                    yield
                finally:
                    waits.discard(wait)
        except TimeoutError:
            if wait.expired() and self.revocation:
                raise self.revocation from None
            if wait.expired() and waits is self._waits:
                raise ClientGone from None
            raise

    def _count(self, size_bytes: int) -> None:
        assert self.load is not None
        self._buffered_bytes += size_bytes
        self.load.buffered_bytes += size_bytes


def open_request_of(scope: Any) -> OpenRequest:
    request: OpenRequest = scope.setdefault("state", {}).setdefault(_KEY, OpenRequest())
    return request


def _interrupt(waits: set[asyncio.Timeout]) -> None:
    for wait in waits:
        if not wait.expired():
            wait.reschedule(0)


def _check_buffers(load: TenantLoad) -> None:
    if load.buffered_bytes > MAX_BUFFERED_BYTES:
        why = f"the tenant's open requests hold over {MAX_BUFFERED_BYTES} bytes"
        raise RequestError(Code.RATE_LIMITED, why)
