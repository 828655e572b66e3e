"""Relays HTTP/1 one request at a time. Each is parsed, checked and serialized again."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

import h11

from sandlot_shared.domain.egress.entries import Host
from sandlot_worker.egress.gateway import requests
from sandlot_worker.egress.gateway.checks import Refusal, RequestChecker
from sandlot_worker.egress.gateway.guest import Guest
from sandlot_worker.egress.gateway.routing import Denied
from sandlot_worker.egress.gateway.streams import Stream, copy
from sandlot_worker.egress.gateway.upstream import Unreachable

_MAX_HEAD_BYTES = 128 * 1024
_IDLE_TIMEOUT_S = 600
_LINGER_S = 2


class HttpPeer:
    """One side of the relay: the guest, or the server."""

    def __init__(
        self, guest: Guest, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER]
    ) -> None:
        self._guest = guest
        self.stream = stream
        self.http = h11.Connection(role, _MAX_HEAD_BYTES)

    @property
    def is_reusable(self) -> bool:
        return self.http.our_state is self.http.their_state is h11.DONE

    async def receive(self) -> object:
        await self._guest.throttle()
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.stream.read())
        return event

    async def send(self, event: h11.Event) -> None:
        if isinstance(event, h11.Data):
            await self.stream.write(*self.http.send_with_data_passthrough(event) or ())
        elif data := self.http.send(event):
            await self.stream.write(data)


class HttpRelay:
    def __init__(
        self,
        guest: Guest,
        stream: Stream,
        checker: RequestChecker,
        dial: Callable[[Host], Awaitable[Stream]],
        dialed: Stream | None,
    ) -> None:
        """`dialed` is an unused connection to the server, for the first request."""
        self._guest = guest
        self._checker = checker
        self._dial = dial
        self._dialed = dialed
        self._client = HttpPeer(guest, stream, h11.SERVER)
        self._server: HttpPeer | None = None

    async def run(self) -> None:
        try:
            while (request := await self._next_request()) and await self._relay_request(request):
                self._client.http.start_next_cycle()
        except* (Denied, requests.InvalidRequest, Unreachable) as errors:
            await _answer(self._client, self._checker.refuse(errors.exceptions[0]))

    async def _next_request(self) -> h11.Request | None:
        async with asyncio.timeout(_IDLE_TIMEOUT_S):
            event = await self._from_guest()
        return event if isinstance(event, h11.Request) else None

    async def _from_guest(self) -> object:
        try:
            return await self._client.receive()
        except h11.RemoteProtocolError as error:
            if self._client.http.trailing_data[1]:
                raise ConnectionResetError("the guest hung up") from None
            # After the colon, h11's message quotes the request. That may hold secrets, which must
            # not reach an event.
            raise requests.InvalidRequest(
                f"not valid HTTP/1: {str(error).partition(':')[0]}"
            ) from None

    async def _relay_request(self, request: h11.Request) -> bool:
        """Relays a request and its response. Returns whether the connection can take another."""
        server = await self._ready_server(self._checker.check(request))
        await server.send(requests.for_upstream(request, await self._checker.secret_headers()))
        async with asyncio.TaskGroup() as tasks:
            upload = tasks.create_task(self._upload(server))
            switched = await self._download(server)
            # Let the upload finish. A server may answer early, and many clients read only after
            # they have sent everything.
            if not upload.done():
                await asyncio.wait([upload], timeout=_IDLE_TIMEOUT_S)
            upload.cancel()
        if switched:
            await self._splice(server)
        return not switched and self._client.is_reusable

    async def _ready_server(self, host: Host) -> HttpPeer:
        server = self._server
        if (
            server
            and server.is_reusable
            and server.stream.is_quiet
            and not server.http.trailing_data[0]
        ):
            server.http.start_next_cycle()
            return server
        stream, self._dialed = self._dialed, None
        if stream is None or stream.has_ended:
            stream = await self._dial(host)
        self._server = HttpPeer(self._guest, stream, h11.CLIENT)
        return self._server

    async def _upload(self, server: HttpPeer) -> None:
        while self._client.http.their_state is h11.SEND_BODY:
            event = await self._from_guest()
            # The server may have answered and closed. The rest is then read and dropped.
            with suppress(OSError, h11.LocalProtocolError):
                # Drop the trailers, which could hold another Host.
                await server.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())

    async def _download(self, server: HttpPeer) -> bool:
        """Relays the response. Returns whether the server has switched to WebSocket."""
        client = self._client
        while True:
            try:
                event = await server.receive()
            except h11.RemoteProtocolError:
                # Reset the connection, as the server did. Clients retry a request when that
                # happens.
                raise ConnectionResetError("the server hung up, or speaks no HTTP") from None
            if isinstance(event, h11.Data):
                await client.send(event)
            elif isinstance(event, h11.EndOfMessage):
                trailers = list(event.headers) if client.http.their_http_version == b"1.1" else []
                await client.send(h11.EndOfMessage(headers=trailers))
                return False
            elif isinstance(event, h11.Response | h11.InformationalResponse):
                if event.status_code >= 200 or client.http.their_http_version == b"1.1":
                    # Build a new response, because h11 can only write HTTP/1.1.
                    status, headers = event.status_code, event.headers.raw_items()
                    await client.send(
                        type(event)(status_code=status, headers=headers, reason=event.reason)
                    )
                if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                    return True
            else:
                raise ConnectionResetError("the server hung up")

    async def _splice(self, server: HttpPeer) -> None:
        async with asyncio.TaskGroup() as tasks:
            for source, target in ((self._client, server), (server, self._client)):
                await target.stream.write(source.http.trailing_data[0])
                tasks.create_task(copy(source.stream, target.stream))


async def refuse(guest: Guest, stream: Stream, refusal: Refusal) -> None:
    client = HttpPeer(guest, stream, h11.SERVER)
    with suppress(h11.RemoteProtocolError, TimeoutError):
        async with asyncio.timeout(_LINGER_S):
            await client.receive()
    await _answer(client, refusal)


async def _answer(client: HttpPeer, refusal: Refusal) -> None:
    if client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        raise ConnectionResetError("the server's answer has begun")
    status, body = refusal.status, f"{refusal.text}\n".encode()
    headers = [
        ("Content-Type", "text/plain; charset=utf-8"),
        ("Content-Length", str(len(body))),
        ("Connection", "close"),
    ]
    await client.send(h11.Response(status_code=status, reason=status.phrase, headers=headers))
    with suppress(h11.LocalProtocolError):  # The answer to HEAD has no body.
        await client.send(h11.Data(body))
    # Read the rest of the request. Closing with data unread would reset the connection, and the
    # guest would lose this answer.
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_S):
            while await client.stream.read():
                pass
