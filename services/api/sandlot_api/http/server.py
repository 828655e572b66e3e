"""The HTTP server, with limits on what a connection may cost before any route sees it.

uvicorn's httptools protocol has no such limits: it buffers headers of any size, and waits for them
for ever.
"""

import asyncio
import resource
import socket
import struct
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from sandlot_api.http import problems, tls
from sandlot_api.http.asgi import refuse
from sandlot_api.http.open_requests import OpenRequest, open_request_of
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.background import Background

MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED = 16
HEAD_TIMEOUT_S = 30
# Longer than clients keep an idle connection, so that the server is never the one to close it.
KEEP_ALIVE_S = 330

# How long to wait after an error. Closing with unread input resets the connection, and the client
# would lose the response.
_LINGER_S = 10
# A reset discards what the transport has not sent yet.
_LAST_WRITE_S = 0.05
# Short, because streams never end by themselves, and their clients can resume them.
_SHUTDOWN_S = 1
_PEER_PROBED_AFTER_S = 60
_MAX_CONNECTIONS = 30_000


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Does nothing, because `run_service` handles the signals."""
        yield


class _Connections:
    """The open connections.

    At the limit, a new one replaces the oldest that has no authenticated request.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self.open: OrderedDict[_Connection | tls.Handshake, None] = OrderedDict()

    def add(self, connection: "_Connection | tls.Handshake") -> None:
        self.open[connection] = None
        while len(self.open) > self._most:
            oldest = next(iter(self.open))
            if oldest.serves_tenant:
                self.open.move_to_end(oldest)
            else:
                del self.open[oldest]
                oldest.abort()


class _Connection(HttpToolsProtocol):
    """One client's connection.

    It always has a request in progress or a timer running, so it cannot idle for ever.
    """

    def __init__(self, connections: _Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connections = connections
        self._timer: asyncio.TimerHandle | None = None
        self._unanswered: deque[tuple[RequestResponseCycle, OpenRequest]] = deque()
        # The bytes since the last headers or body data. Trailers and chunk extensions count too.
        self._framing_bytes = 0
        self._is_in_body = self._is_in_head = self._is_done_reading = False

    @property
    def serves_tenant(self) -> bool:
        return any(request.load for _, request in self._unanswered)

    def abort(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._after(HEAD_TIMEOUT_S, self._time_out)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unregister()
        # uvicorn notifies only the last of several pipelined requests, so notify them all.
        for cycle, request in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
            request.hang_up()

    def handle_websocket_upgrade(self) -> None:
        if self._unanswered:
            self.transport.abort()
        else:
            super().handle_websocket_upgrade()
        self._unregister()

    def data_received(self, data: bytes) -> None:
        unread = memoryview(data)
        while unread and not self._is_done_reading:
            room = MAX_HEAD_BYTES - self._framing_bytes
            piece, unread = unread[:room], unread[room:]
            self._framing_bytes += len(piece)
            super().data_received(piece)  # type: ignore[arg-type]
            if self._framing_bytes >= MAX_HEAD_BYTES:
                why = f"the URL and the headers are over the limit of {MAX_HEAD_BYTES} bytes"
                self._refuse(RequestError(Code.HEADERS_TOO_LARGE, why))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_head = True
        if not self._unanswered:
            self._after(HEAD_TIMEOUT_S, self._time_out)

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many pipelined requests")
        earlier = self.cycle
        super().on_headers_complete()
        # A WebSocket handshake does not start a request cycle.
        if self.cycle is not earlier:
            request = open_request_of(self.scope)
            request.reset_connection = self._reset
            self._unanswered.append((self.cycle, request))
        self._framing_bytes, self._is_in_head, self._is_in_body = 0, False, True
        self._stop_timer()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._framing_bytes, self._is_in_body = 0, False
        # uvicorn stops reading after a large body or a pipelined request, and would miss a hangup.
        self.flow.resume_reading()
        self._await_next()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if self in self._connections.open:
            self._connections.open.move_to_end(self)
            self._await_next()

    def send_400_response(self, msg: str) -> None:
        self._refuse(RequestError(Code.INVALID_REQUEST, "this is not a valid HTTP/1.1 request"))

    def _await_next(self) -> None:
        if self._unanswered or self._is_done_reading:
            return
        if self._is_in_body:
            # The response is already sent. The rest of the body is read only to be discarded.
            self._after(HEAD_TIMEOUT_S, self.transport.close)
        elif self._is_in_head:
            self._after(HEAD_TIMEOUT_S, self._time_out)
        else:
            self._after(KEEP_ALIVE_S, self.transport.close)

    def _time_out(self) -> None:
        if self._is_in_head:
            why = f"the request's headers took over {HEAD_TIMEOUT_S} s"
            self._refuse(RequestError(Code.REQUEST_TIMEOUT, why))
        else:
            self.transport.close()

    def _refuse(self, refusal: RequestError) -> None:
        if self._is_done_reading:
            return
        self._is_done_reading = True
        if self._unanswered or self.transport.is_closing():
            # The client would mistake the error for the response to an earlier request.
            self.transport.abort()
            return
        problem = problems.problem_of(refusal)
        body = msgspec.json.encode(problem)
        head = (
            f"HTTP/1.1 {problem.status} {problem.title}\r\ncontent-type: {problems.MEDIA_TYPE}\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        if self.transport.can_write_eof():  # TLS cannot close one direction alone.
            self.transport.write_eof()
        self._after(_LINGER_S, self.transport.abort)

    def _reset(self) -> None:
        """Some clients take a reset for a broken connection, and a close for a malformed answer."""
        if not self.transport.is_closing():
            no_linger = struct.pack("ii", 1, 0)
            client = self.transport.get_extra_info("socket")
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            self._after(_LAST_WRITE_S, self.transport.abort)

    def _after(self, delay_s: float, action: Callable[[], None]) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(delay_s, action)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _unregister(self) -> None:
        self._is_done_reading = True
        self._stop_timer()
        self._connections.open.pop(self, None)


class _WebSocket(WebSocketsSansIOProtocol):
    def handle_cont(self, event: Frame) -> None:
        """Drops empty fragments.

        They would pile up, because they never reach the limit on a message's size.
        """
        if event.data or event.fin:
            super().handle_cont(event)


def tracked(app: Any) -> Any:
    async def run(scope: Any, receive: Any, send: Any) -> None:
        request = open_request_of(scope)
        await request.run(app, scope, receive, send)
        if request.revocation and not request.has_begun_answer:
            problem = problems.problem_of(request.revocation)
            await refuse(scope, send, (problem.status, problems.MEDIA_TYPE, problem))

    return run


async def serve(
    app: Any, listener: socket.socket, certificate: tls.Certificate | None = None
) -> None:
    # Accepted sockets inherit TCP keepalive, so a client whose host has vanished is seen to hang
    # up.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PEER_PROBED_AFTER_S)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PEER_PROBED_AFTER_S // 4)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A call into a sandbox takes a second descriptor, for its worker.
    connections = _Connections(min(_MAX_CONNECTIONS, most_files // 2))

    class Protocol(_Connection):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(connections, **arguments)

    server = _Server(
        uvicorn.Config(
            tracked(app),
            http=Protocol,
            ws=_WebSocket,
            ws_max_size=wire.MAX_WEBSOCKET_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            # Either side may stop reading for a long time, and a pong would be stuck behind the
            # unread data.
            ws_ping_timeout=None,
            # uvicorn would let any client on loopback choose the scheme, by X-Forwarded-Proto.
            proxy_headers=False,
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
    )
    serving = asyncio.create_task(server.serve([] if certificate else [listener]))
    try:
        if certificate:
            state = {"config": server.config, "server_state": server.server_state, "app_state": {}}
            await _serve_tls(listener, certificate, connections, lambda: Protocol(**state))
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        await serving


async def _serve_tls(
    listener: socket.socket,
    certificate: tls.Certificate,
    connections: _Connections,
    protocol: Callable[[], asyncio.Protocol],
) -> None:
    handshakes = Background()

    async def shake(handshake: tls.Handshake) -> None:
        try:
            await handshake.run(certificate, protocol, HEAD_TIMEOUT_S)
        finally:
            connections.open.pop(handshake, None)

    def on_client(client: socket.socket) -> None:
        connections.add(handshake := tls.Handshake(client))
        handshakes.start(shake(handshake))

    with listener:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(certificate.follow())
            await tls.accept(listener, on_client)
