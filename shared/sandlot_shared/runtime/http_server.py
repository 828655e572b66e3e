"""An HTTP server with a thread for each connection, for listeners that get few requests."""

import socket
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MAX_CONNECTIONS = 128
MAX_CONNECTION_AGE_S = 60


class BoundedHttpServer(ThreadingHTTPServer):
    """Closes the oldest connections, so that silent or slow clients cannot exhaust the process.

    The standard library's handler already limits a request's headers to 100 lines of 64 KiB.
    """

    request_queue_size = MAX_CONNECTIONS

    def __init__(self, address: tuple[str, int], handler: type[BaseHTTPRequestHandler]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._accepted_at: dict[socket.socket, float] = {}
        super().__init__(address, handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._accepted_at[request] = time.monotonic()
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._accepted_at.pop(request, None)
        super().shutdown_request(request)

    def service_actions(self) -> None:
        """`serve_forever` calls it after each new connection, and twice a second."""
        oldest_kept = time.monotonic() - MAX_CONNECTION_AGE_S
        for connection, accepted_at in self._accepted_at.copy().items():
            if accepted_at < oldest_kept or len(self._accepted_at) > MAX_CONNECTIONS:
                self._accepted_at.pop(connection, None)
                with suppress(OSError):
                    # Call the plain socket's method: `SSLSocket.shutdown` would drop TLS from a
                    # connection that is still in use.
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)
