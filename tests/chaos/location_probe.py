"""Finds out which worker runs each sandbox, without asking Sandlot.

A loop in every guest connects to this server and says its name. The connection's source address is
that of the worker's host.
"""

import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tests.chaos.hosts import BRIDGE_ADDRESS

_PORT = 7001
_DEVICE = f"/dev/tcp/{BRIDGE_ADDRESS}/{_PORT}"
# The server speaks first, so that an answer proves that the guest ran after that moment.
SCRIPT = f"""
exec 4<> <(:)
while :; do
    {{ read -t 3 <&3 && read name < /etc/hostname && echo $name >&3; }} 3<> {_DEVICE}
    read -t 1 <&4
done &> /dev/null
"""
WHERE = f"read -t 3 address < {_DEVICE} && echo $address"
"""A command that prints the address of the host on which it runs."""
POLICY = {"allow": [f"{BRIDGE_ADDRESS}:{_PORT}"]}


class Sighting(NamedTuple):
    at: float
    sandbox_id: str
    address: str


@contextmanager
def listening():
    """Yields a list of sightings, which grows while the server runs."""
    seen = []

    class Handler(socketserver.StreamRequestHandler):
        timeout = 5

        def handle(self):
            with suppress(OSError):
                asked_at = time.time()
                self.wfile.write(f"{self.client_address[0]}\n".encode())
                if name := self.rfile.readline(100).decode().strip():
                    seen.append(Sighting(asked_at, name, self.client_address[0]))

    with socketserver.ThreadingTCPServer((BRIDGE_ADDRESS, _PORT), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield seen
        finally:
            server.shutdown()
