"""Carries one TCP connection to a server in the guest, also one that listens on loopback alone."""

import errno
import os
import socket
from contextlib import suppress
from select import EPOLLIN, EPOLLOUT, POLLOUT, poll

from sandlot_guest import errors, protocol
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.errors import RequestError
from sandlot_guest.loop import Loop

_ADDRESSES = (
    (socket.AF_INET, b"127.0.0.1"),
    (socket.AF_INET6, b"::1"),
    (socket.AF_INET, protocol.GUEST_ADDRESS.encode()),
)
_CHUNK_BYTES = 128 * 1024
_CONNECT_WAIT_MS = 50


class Tunnel(Exchange):
    def __init__(self, loop: Loop, connection: Connection, server: socket.socket) -> None:
        self._loop, self._connection, self._server = loop, connection, server
        self._unsent = bytearray()
        self._host_ended = self._server_ended = self._write_failed = False

    @classmethod
    def begin(cls, loop: Loop, connection: Connection, fields: list[bytes]) -> None:
        connection.exchange = tunnel = cls(loop, connection, _connect(int(fields[0])))
        connection.send(DONE_FRAME)
        tunnel._update_backpressure()

    def on_frame(self, kind: int, payload: bytes) -> None:
        self._unsent += payload
        self._host_ended |= kind == protocol.DONE
        self._write()
        self._update_backpressure()

    def on_writable(self) -> None:
        self._update_backpressure()

    def release(self) -> None:
        self._loop.unwatch(self._server.fileno())
        self._server.close()
        self._connection.hold_input(False)

    def _on_ready(self, _events: int) -> None:
        self._write()
        if not (self._server_ended or self._connection.blocked):
            try:
                data = self._server.recv(_CHUNK_BYTES)
            except BlockingIOError:
                pass
            except OSError as error:
                self._connection.refuse(errors.PORT_UNREACHABLE, f"the server: {error.strerror}")
                return
            else:
                self._server_ended = not data
                self._connection.send(protocol.frame(protocol.CHUNK, data) if data else DONE_FRAME)
        self._update_backpressure()

    def _write(self) -> None:
        try:
            if self._unsent:
                del self._unsent[: self._server.send(self._unsent)]
            if self._host_ended and not self._unsent:
                self._server.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            # The server has stopped reading, but what it has written can still be read.
            self._unsent.clear()
            self._write_failed = True

    def _update_backpressure(self) -> None:
        if self._host_ended and self._server_ended and not self._unsent:
            self._connection.finish(protocol.frame(protocol.FILE_END, bytes(8)))
            return
        if self._server_ended and self._write_failed:
            self._connection.refuse(errors.PORT_UNREACHABLE, "the server has closed the connection")
            return
        self._connection.hold_input(len(self._unsent) > _CHUNK_BYTES)
        can_read = not (self._server_ended or self._connection.blocked)
        if events := EPOLLIN * can_read | EPOLLOUT * bool(self._unsent):
            self._loop.watch(self._server.fileno(), events, self._on_ready)
        else:
            self._loop.unwatch(self._server.fileno())


def _connect(port: int) -> socket.socket:
    """Blocks briefly: a local connect ends at once, unless the server's backlog is full."""
    code = errno.ECONNREFUSED
    for family, address in _ADDRESSES:
        with suppress(OSError):
            server = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if (code := server.connect_ex((address, port))) in (0, errno.EINPROGRESS):
                answer = poll()
                answer.register(server, POLLOUT)
                answer.poll(_CONNECT_WAIT_MS)
                code = server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if not code:
                return server
            server.close()
    message = f"nothing in the sandbox listens on port {port} ({os.strerror(code)})"
    raise RequestError(errors.PORT_UNREACHABLE, message)
