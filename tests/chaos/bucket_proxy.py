"""A relay in front of an S3 server, which can be slow, stall or refuse."""

import re
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

_REQUEST_LINE = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /\S* HTTP/1\.1\r\n")
_SLOW_DOWN = b"<Error><Code>SlowDown</Code></Error>"
_REFUSAL = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (
    len(_SLOW_DOWN),
    _SLOW_DOWN,
)


class BucketProxy:
    def __init__(self):
        self.is_refusing = False
        self.uplink_bytes_per_s = None
        """Shared by all connections."""
        self.stalls = []
        """Patterns. The next request whose first line matches one gets no answer."""
        self.delay_s = 0
        """Added to each request."""
        self.requests = self.refused = 0
        self._uplink = threading.Lock()

    @contextmanager
    def serving(self, endpoint):
        """Yields its own endpoint, on the same address as the server's."""
        url, relay = urlsplit(endpoint), self._relay

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with suppress(OSError), socket.create_connection((url.hostname, url.port)) as s3:
                    relay(self.request, s3)

        with socketserver.ThreadingTCPServer((url.hostname, 0), Handler) as server:
            server.daemon_threads = True
            # The default queue of five drops parallel connections, which then wait for a second.
            server.socket.listen(128)
            threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
            try:
                yield f"http://{url.hostname}:{server.server_address[1]}"
            finally:
                server.shutdown()

    def _relay(self, client, s3):
        for each in (client, s3):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_pass_answers, args=(s3, client), daemon=True).start()
        is_swallowed = False
        try:
            while data := client.recv(65536):
                if not is_swallowed and (line := _REQUEST_LINE.match(data)):
                    is_swallowed = self._intercepts(client, line[0].decode())
                if rate := self.uplink_bytes_per_s:
                    with self._uplink:
                        time.sleep(len(data) / rate)
                if not is_swallowed:
                    s3.sendall(data)
        finally:
            s3.shutdown(socket.SHUT_RDWR)

    def _intercepts(self, client, line):
        self.requests += 1
        time.sleep(self.delay_s)
        if self.is_refusing:
            self.refused += 1
            client.sendall(_REFUSAL)
            return True
        with self._uplink:
            pattern = next((each for each in self.stalls if re.search(each, line)), None)
            if pattern:
                self.stalls.remove(pattern)
        return bool(pattern)


def _pass_answers(s3, client):
    with suppress(OSError):
        while data := s3.recv(65536):
            client.sendall(data)
        client.shutdown(socket.SHUT_RDWR)
