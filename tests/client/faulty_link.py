"""A loopback relay in front of the real API that records requests and breaks them on demand."""

import json
import re
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import msgspec

from sandlot import TransferProgress

_REQUEST_LINE = re.compile(rb"(GET|POST|PUT|PATCH|DELETE) (/\S*) HTTP/1\.1\r\n")
_PROBLEM = json.dumps(
    {"type": "about:blank", "title": "", "status": 503, "detail": "busy", "code": "unavailable"}
).encode()
_ANSWER = b"HTTP/1.1 %d Canned\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s"


@dataclass
class Fault:
    """Strikes the next request whose method and target match `pattern`."""

    pattern: str
    unavailable: bool = False
    answer: bytes | None = None
    cut_request_at: int | None = None
    cut_reply_at: int | None = None
    hold_reply: bool = False
    struck: threading.Event = field(default_factory=threading.Event)

    @property
    def canned(self):
        """What the client gets in place of the API's answer, if anything."""
        status, body = (503, _PROBLEM) if self.unavailable else (200, self.answer)
        return body and _ANSWER % (status, len(body), body)


class FaultyLink:
    def __init__(self, api_url):
        api = urlsplit(api_url)
        self._api = (api.hostname, api.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._faults = []
        self._sockets = []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.requests = []
        self.connections = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def plan(self, pattern, **how):
        fault = Fault(pattern, **how)
        self._faults.append(fault)
        return fault

    def plan_transfer(self, pattern, operation, done_bytes, total_bytes):
        """Shows a real operation in mid-transfer, where a quick one is never caught."""
        progress = TransferProgress("store", done_bytes, total_bytes)
        running = msgspec.structs.replace(operation, state="running", progress=progress)
        self.plan(pattern, answer=msgspec.json.encode(running))

    def close(self):
        for sock in [self._listener, *self._sockets]:
            _shut(sock)
            sock.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                api = socket.create_connection(self._api)
                self._sockets += [client, api]
                self.connections += 1
                _Relay(client, api, self._see)

    def _see(self, request):
        self.requests.append(request)
        for fault in self._faults:
            if re.search(fault.pattern, request):
                self._faults.remove(fault)
                return fault
        return Fault("")


class _Relay:
    def __init__(self, client, api, see):
        self._client, self._api, self._see = client, api, see
        self._fault, self._sent, self._answered = Fault(""), 0, 0
        for sock in (client, api):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for direction in (self._requests, self._replies):
            threading.Thread(target=self._pump, args=(direction,), daemon=True).start()

    def _pump(self, direction):
        with suppress(OSError):
            direction()
        _shut(self._client)
        _shut(self._api)

    def _requests(self):
        while data := self._client.recv(65536):
            if line := _REQUEST_LINE.match(data):
                self._fault = self._see(b" ".join(line.groups()).decode())
                self._sent = self._answered = 0
                if self._fault.canned:
                    self._fault.struck.set()
                    self._client.sendall(self._fault.canned)
            if self._fault.canned:
                continue
            if not self._pass(data, self._api, self._fault.cut_request_at, self._sent):
                return
            self._sent += len(data)

    def _replies(self):
        while data := self._api.recv(65536):
            if self._fault.hold_reply:
                self._fault.struck.set()
                continue
            before, self._answered = self._answered, self._answered + len(data)
            if not self._pass(data, self._client, self._fault.cut_reply_at, before):
                return

    def _pass(self, data, to, cut_at, passed):
        if cut_at is None or passed + len(data) <= cut_at:
            to.sendall(data)
            return True
        self._fault.struck.set()
        to.sendall(data[: cut_at - passed])
        return False


def _shut(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
