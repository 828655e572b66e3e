"""Forwards a local TCP port to a port in a sandbox."""

import json
import socket
import socketserver
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from sandlot._http.addresses import Address
from sandlot._http.session import Session
from sandlot._http.transport import proxy_for
from sandlot_shared.protocol.wire import MAX_WEBSOCKET_MESSAGE_BYTES

OnError = Callable[[str], object]

_CHUNK_BYTES = 128 * 1024


class Forwarding(socketserver.ThreadingTCPServer):
    """Serves in background threads, from its creation until it is closed or its block ends."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(
        self, session: Session, path: str, address: tuple[str, int], on_error: OnError | None
    ) -> None:
        self._session, self._path, self._on_error = session, path, on_error
        self._clients: set[socket.socket] = set()
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, socketserver.BaseRequestHandler)
        self.port: int = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        for client in list(self._clients):
            _shut_down(client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def finish_request(self, request: object, _address: object) -> None:
        assert isinstance(request, socket.socket)
        self._clients.add(request)
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            with self._connect() as tunnel:
                self._pump(request, tunnel)
        except (OSError, WebSocketException) as error:
            if self._on_error and not isinstance(error, ConnectionResetError | BrokenPipeError):
                self._on_error(str(error))
            _reset(request)
        finally:
            self._clients.discard(request)
            _shut_down(request)

    def _connect(self) -> ClientConnection:
        *others, last = self._session.addresses.in_order(self._path)
        for address in others:
            try:
                return self._connect_to(address)
            except (OSError, WebSocketException):
                address.avoid()
        return self._connect_to(last)

    def _connect_to(self, address: Address) -> ClientConnection:
        has_own_ca = self._session.ca_file and address.base.scheme == "https"
        return connect(
            "ws" + address.url.removeprefix("http") + self._path,
            ssl=self._session.tls if has_own_ca else None,
            additional_headers={"Authorization": self._session.authorization},
            proxy=proxy_for(address.base),
            compression=None,
            max_size=MAX_WEBSOCKET_MESSAGE_BYTES,
            # No pings: either side may stop reading for long, and a ping would then time out.
            ping_interval=None,
        )

    def _pump(self, client: socket.socket, tunnel: ClientConnection) -> None:
        for message in tunnel:
            if isinstance(message, bytes) and message:
                client.sendall(message)
            elif isinstance(message, bytes):
                client.shutdown(socket.SHUT_WR)
            elif (notice := json.loads(message))["type"] == "error":
                raise OSError(notice["detail"])
            elif notice["type"] == "connected":
                threading.Thread(target=_send_all, args=(client, tunnel), daemon=True).start()


def _send_all(client: socket.socket, tunnel: ClientConnection) -> None:
    try:
        while data := client.recv(_CHUNK_BYTES):
            tunnel.send(data)
        tunnel.send(b"")
    except (OSError, WebSocketException):
        tunnel.close()


def _reset(client: socket.socket) -> None:
    """Resets the connection, so the client cannot mistake a cut stream for a complete one."""
    with suppress(OSError):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.shutdown(socket.SHUT_RD)
    client.close()


def _shut_down(client: socket.socket) -> None:
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
