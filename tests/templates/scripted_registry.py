"""An HTTP server on loopback whose answers a test writes."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serving(answer, host="127.0.0.1", tls=None):
    """`answer` gives the status, headers and body for a path."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            # skopeo tries TLS first.
            if tls or self.connection.recv(1, socket.MSG_PEEK) != b"\x16":
                super().handle()

        def do_GET(self):
            seen.append(self.path)
            status, headers, body = answer(self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield SimpleNamespace(port=server.server_port, seen=seen)
        finally:
            server.shutdown()


def error(status, code, message):
    body = json.dumps({"errors": [{"code": code, "message": message}]}).encode()
    return status, {"Content-Type": "application/json", "Retry-After": "0"}, body
