"""Relays HTTP/2. Each stream's request is parsed, checked and encoded again.

A guest's connection has one connection to the server, and a stream has the same id on both. So
pings and GOAWAY pass from end to end, and mean what they would mean without the gateway.

Flow control passes too: each side may send as much as the other has said it will take. Data
therefore goes straight on, and a stream that nobody reads holds up no other. It has to queue only
when a side's window is smaller than the protocol's default, or shrinks. Like a full socket, a full
queue stops the reading of the other side.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import quote

from h2 import events
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import Frame

from sandlot_shared.domain.egress.entries import Host
from sandlot_shared.domain.egress.rules import Rules
from sandlot_worker.egress.gateway import requests
from sandlot_worker.egress.gateway.checks import Refusal, RequestChecker
from sandlot_worker.egress.gateway.guest import Guest
from sandlot_worker.egress.gateway.http2_peer import Http2Peer, Violation, is_bulk
from sandlot_worker.egress.gateway.routing import Denied
from sandlot_worker.egress.gateway.streams import Stream
from sandlot_worker.egress.gateway.upstream import Unreachable

MAX_QUEUED_BYTES = 1024 * 1024

_FLUSH_BYTES = 64 * 1024
_REFUSING_S = 10
_REFUSAL_DELAY_S = 0.05
# PERMISSION_DENIED and UNAVAILABLE.
_GRPC_STATUS = {HTTPStatus.FORBIDDEN: b"7", HTTPStatus.BAD_GATEWAY: b"14"}


class Http2Relay:
    def __init__(
        self,
        guest: Guest,
        stream: Stream,
        checker: RequestChecker,
        dial: Callable[[Host], Awaitable[Stream]],
        dialed: Stream | None,
    ) -> None:
        """Without `dialed`, the server is dialed for the first request that passes."""
        self._guest = guest
        self._checker = checker
        self._dial = dial
        self._client = Http2Peer(stream, is_guest=True)
        self._server: Http2Peer | None = None
        self._connected = asyncio.Event()
        # The secrets for the requests of the chunk at hand, and the rules that asked for them.
        # These requests all came before the fetch began, so one fetch serves them.
        self._secrets: tuple[Rules, requests.Headers] | None = None
        # What each request with a Content-Length has yet to send.
        self._bytes_due: dict[int, int] = {}
        if dialed:
            self._connect(dialed)

    async def run(self) -> None:
        """Returns when either side has ended the connection."""
        async with asyncio.TaskGroup() as tasks:
            sides = [tasks.create_task(self._from_guest()), tasks.create_task(self._from_server())]
            await asyncio.wait(sides, return_when=asyncio.FIRST_COMPLETED)
            for side in sides:
                side.cancel()
        self._client.flush()

    def _connect(self, stream: Stream) -> Http2Peer:
        self._server = Http2Peer(stream, is_guest=False)
        self._server.passes_pings = self._client.passes_pings = True
        self._connected.set()
        return self._server

    def _opposite(self, source: Http2Peer) -> Http2Peer | None:
        return self._server if source is self._client else self._client

    async def _from_guest(self) -> None:
        try:
            await self._relay_from(self._client)
        except Violation as violation:
            self._client.go_away(violation.code, self._checker.refuse(violation).text)

    async def _from_server(self) -> None:
        await self._connected.wait()
        assert self._server is not None
        try:
            with suppress(OSError):
                await self._relay_from(self._server)
        except Violation as violation:
            refusal = self._checker.refuse(Unreachable(str(violation)))
            self._client.go_away(ErrorCodes.INTERNAL_ERROR, refusal.text)
        self._server.close()
        self._client.flush()
        # What the server sent before it left still reaches the guest.
        await self._client.wait_until_queued(0)

    async def _relay_from(self, source: Http2Peer) -> None:
        await self._flush(source)
        while chunk := await source.stream.read():
            if source is self._client:
                self._secrets = None
            for frame in source.split(chunk):
                if is_bulk(frame):
                    self._relay_frame(source, frame)
                    continue
                await self._guest.throttle()
                with self._guest.metered():
                    request = self._relay_frame(source, frame)
                if request:
                    await self._relay_request(request)
                # HPACK can turn a few bytes into many, so one chunk's output has no useful bound.
                if (target := self._opposite(source)) and (
                    target.unsent_bytes() > _FLUSH_BYTES or target.queued_bytes > MAX_QUEUED_BYTES
                ):
                    await self._flush(source)
            await self._flush(source)

    async def _flush(self, source: Http2Peer) -> None:
        """Sends what is pending, and waits until `source` may be read again."""
        if target := self._opposite(source):
            source.match_window(target, 0)
            target.match_window(source, 0)
            target.flush()
        source.flush()
        if target:
            await target.stream.drain()
            await target.wait_until_queued(MAX_QUEUED_BYTES)
        # A peer may write all before it reads. So wait for it only if its own frames have caused
        # more answers than relayed data could have left.
        if source.stream.unsent_bytes > MAX_QUEUED_BYTES:
            await source.stream.drain()

    def _relay_frame(self, source: Http2Peer, frame: memoryview) -> events.RequestReceived | None:
        """Relays the frame, or returns the request that it completes."""
        target = self._opposite(source)
        for event in source.receive(frame):
            if isinstance(event, events.RequestReceived):
                if source is not self._client:
                    raise Violation("not valid HTTP/2: the server opened a stream")
                return event
            if target:
                self._relay_event(event, source, target)
        return None

    def _relay_event(
        self, event: events.Event | Frame, source: Http2Peer, target: Http2Peer
    ) -> None:
        from_guest = source is self._client
        match event:
            case events.DataReceived(stream_id=stream_id, data=data):
                if from_guest and stream_id in self._bytes_due:
                    self._bytes_due[stream_id] -= len(data)
                target.send_data(stream_id, data, end=bool(event.stream_ended))
                if event.flow_controlled_length > len(data):
                    # Padding is not passed on, so the target will never grant it back.
                    source.match_window(target, stream_id)
            case events.ResponseReceived() | events.InformationalResponseReceived():
                if not event.headers:
                    raise Violation("not valid HTTP/2: a response has no status")
                ended = isinstance(event, events.ResponseReceived) and bool(event.stream_ended)
                target.send_headers(event.stream_id, event.headers, end=ended)
            case events.TrailersReceived(stream_id=stream_id):
                # h2 checks the length only of a body that ends with DATA. A server's HTTP/1 back
                # end would take the missing bytes from the next request, which may hold a secret.
                if from_guest and self._bytes_due.get(stream_id):
                    raise Violation(requests.SHORT_BODY)
                # Drop a request's trailers, which could hold another Host.
                trailers = () if from_guest else event.headers
                target.send_data(stream_id, b"", end=True, trailers=trailers)
            case events.StreamEnded() if from_guest:
                self._bytes_due.pop(event.stream_id, None)
            case events.StreamReset():
                self._bytes_due.pop(event.stream_id, None)
                target.reset(event.stream_id, event.error_code or ErrorCodes.NO_ERROR)
            case events.WindowUpdated():
                target.match_window(source, event.stream_id)
            case events.RemoteSettingsChanged():
                if SettingCodes.INITIAL_WINDOW_SIZE in event.changed_settings:
                    for stream_id in source.stream_ids:
                        target.match_window(source, stream_id)
                if not from_guest:
                    target.announce_max_streams(source.max_streams)
            case Frame():
                target.send_frame(event)

    async def _relay_request(self, event: events.RequestReceived) -> None:
        """The guest's later frames wait for this, since streams must open in the order of ids."""
        stream_id, ended = event.stream_id, bool(event.stream_ended)
        try:
            with self._guest.metered():
                request, scheme = requests.from_http2(event.headers, has_body=not ended)
                host = self._checker.check(request)
            server = self._server or self._connect(await self._dial(host))
            if not (self._secrets and self._secrets[0] is self._guest.rules):
                added = await self._checker.secret_headers()
                self._secrets = self._guest.rules, added
            if not server.has_room_for_a_stream:
                self._client.reset(stream_id, ErrorCodes.REFUSED_STREAM)
                return
            with self._guest.metered():
                headers = requests.to_http2(request, scheme, self._secrets[1])
                server.open_stream(stream_id, headers, end=ended)
        except (Denied, requests.InvalidRequest, Unreachable) as error:
            _answer(self._client, event, self._checker.refuse(error))
            # In HTTP/1 a refusal costs a connection, and those have a rate limit.
            while not self._guest.explanations.take():
                self._client.flush()
                await asyncio.sleep(_REFUSAL_DELAY_S)
            return
        if length := requests.content_length(request):
            self._bytes_due[stream_id] = length
        server.match_window(self._client, stream_id)
        self._client.match_window(server, stream_id)


async def refuse(guest: Guest, stream: Stream, refusal: Refusal) -> None:
    """Answers every request for a short while. The guest's later ones get a new connection."""
    client, gone_away = Http2Peer(stream, is_guest=True), False
    client.flush()
    with suppress(TimeoutError, Violation):
        async with asyncio.timeout(_REFUSING_S):
            while chunk := await stream.read():
                for frame in client.split(chunk):
                    await guest.throttle()
                    with guest.metered():
                        for event in client.receive(frame):
                            if isinstance(event, events.RequestReceived):
                                _answer(client, event, refusal)
                if client.stream_ids and not gone_away:
                    client.go_away(ErrorCodes.NO_ERROR, "")
                    gone_away = True
                client.flush()
                await stream.drain()


def _answer(client: Http2Peer, request: events.RequestReceived, refusal: Refusal) -> None:
    stream_id, fields = request.stream_id, dict[bytes, bytes](request.headers)
    if fields.get(b"content-type", b"").startswith(b"application/grpc"):
        # A gRPC client shows no body, and takes the status from these headers.
        headers = [
            (b":status", b"200"),
            (b"content-type", b"application/grpc"),
            (b"grpc-status", _GRPC_STATUS[refusal.status]),
            (b"grpc-message", quote(refusal.text, safe=" :;,*/'").encode()),
        ]
        client.send_headers(stream_id, headers, end=True)
    else:
        body, is_head = f"{refusal.text}\n".encode(), fields.get(b":method") == b"HEAD"
        headers = [
            (b":status", b"%d" % refusal.status),
            (b"content-type", b"text/plain; charset=utf-8"),
            (b"content-length", b"%d" % len(body)),
        ]
        client.send_headers(stream_id, headers, end=is_head)
        client.send_data(stream_id, body, end=True)
    client.reset(stream_id, ErrorCodes.NO_ERROR)
