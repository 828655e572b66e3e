"""Accepts the host's connections and hands each request to its handler."""

import os
import select
import socket
from collections.abc import Callable

from sandlot_guest import errors, protocol
from sandlot_guest.boot import INTERFACE
from sandlot_guest.connection import DONE_FRAME, Connection
from sandlot_guest.errors import RequestError
from sandlot_guest.loop import Loop

Handler = Callable[[Connection, list[bytes]], object]

# Above the host's own limit, so that stale connections cannot lock it out after a restore.
MAX_CONNECTIONS = 1024
# Much smaller than a ring buffer, so output that is lost with a connection can be read again.
_SEND_BUFFER_BYTES = 128 * 1024


class Server:
    def __init__(self, loop: Loop, handlers: dict[int, Handler]) -> None:
        self._loop = loop
        self._handlers = {**handlers, protocol.DROP_STALE: self._drop_stale}
        # Each connection with its port on the host, oldest first.
        self._connections: dict[Connection, int] = {}
        self._listener = listener = socket.socket()
        # Accepted sockets inherit these options.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, INTERFACE)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((protocol.GUEST_ADDRESS.encode(), protocol.AGENT_PORT))
        listener.listen(MAX_CONNECTIONS)
        listener.setblocking(False)
        loop.watch(listener.fileno(), select.EPOLLIN, self._accept)

    def announce(self) -> None:
        """Tells the host that the agent is listening.

        The agent serves whether or not that arrives.
        """
        caller = socket.socket()
        caller.setblocking(False)
        caller.connect_ex((protocol.HOST_ADDRESS.encode(), protocol.ANNOUNCE_PORT))

        def hang_up(_events: int) -> None:
            self._loop.unwatch(caller.fileno())
            caller.close()

        self._loop.watch(caller.fileno(), select.EPOLLOUT, hang_up)

    def _accept(self, _events: int) -> None:
        accepted, (address, port) = self._listener.accept()
        if address != protocol.HOST_ADDRESS or len(self._connections) >= MAX_CONNECTIONS:
            accepted.close()
            return
        fd = accepted.detach()
        os.set_blocking(fd, False)
        self._connections[Connection(self._loop, fd, self._handle, self._connections.pop)] = port

    def _handle(self, connection: Connection, kind: int, payload: bytes) -> None:
        handler = self._handlers.get(kind)
        if handler is None:
            message = f"this sandbox's agent (protocol {protocol.VERSION}) lacks request {kind}"
            raise RequestError(errors.INVALID_REQUEST, message)
        handler(connection, protocol.unpack_fields(payload))

    def _drop_stale(self, connection: Connection, fields: list[bytes]) -> None:
        live_ports = set(map(int, fields[0].split()))
        for other, port in list(self._connections.items()):
            # Connections accepted after this one are live, but may be too new for its list.
            if other is connection:
                break
            if port not in live_ports:
                other.close()
        connection.send(DONE_FRAME)
