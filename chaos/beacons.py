"""Where sandboxes are seen to run, by what they send out and not by what Sandlot says."""

import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

from chaos.hosts import HUB

_PORT = 7001
# The server speaks first, so that an answer proves that the guest ran after that moment.
SCRIPT = f"""
exec 4<> <(:)
while :; do
    {{ read -t 3 <&3 && read name < /etc/hostname && echo $name >&3; }} 3<> /dev/tcp/{HUB}/{_PORT}
    read -t 1 <&4
done &> /dev/null
"""
POLICY = {"allow": [f"{HUB}:{_PORT}"]}


class Beacon(NamedTuple):
    at: float
    sandbox_id: str
    address: str


@contextmanager
def listening():
    """Yields the list that it fills."""
    seen = []

    class Asker(socketserver.StreamRequestHandler):
        timeout = 5

        def handle(self):
            with suppress(OSError):
                asked_at = time.time()
                self.wfile.write(b"who?\n")
                if name := self.rfile.readline(100).decode().strip():
                    seen.append(Beacon(asked_at, name, self.client_address[0]))

    with socketserver.ThreadingTCPServer((HUB, _PORT), Asker) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield seen
        finally:
            server.shutdown()
