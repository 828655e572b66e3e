"""Serves the tests' site over HTTP/2, by handing each stream to it as an HTTP/1 request."""

import io
import itertools
import select
from http.client import parse_headers

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from tests.egress.site import MIB, Site

_FRAME_BYTES = 16 * 1024


class _InMemory(Site):
    def setup(self):
        self.connection, request = self.request
        self.rfile, self.wfile = io.BytesIO(request), io.BytesIO()

    def finish(self):
        pass


class Http2Site:
    def __init__(self, connection, address, server):
        self._connection, self._address, self._server = connection, address, server
        # It takes any request, so that only the gateway can have refused one.
        self._h2 = H2Connection(H2Configuration(client_side=False, validate_inbound_headers=False))
        self._requests = {}
        # For each answer under way: its next frame's data, and an iterator over the rest.
        self._bodies = {}
        self._h2.initiate_connection()
        while self._exchange():
            pass

    def _exchange(self):
        is_busy = [self._send_some(stream_id) for stream_id in list(self._bodies)]
        self._connection.sendall(self._h2.data_to_send())
        if any(is_busy) and not select.select([self._connection], [], [], 0)[0]:
            return True
        data = self._connection.recv(65536)
        for event in self._h2.receive_data(data):
            self._handle(event)
        return bool(data)

    def _handle(self, event):
        match event:
            case events.RequestReceived():
                self._server.internet.seen.append(("stream", event.headers))
                self._requests[event.stream_id] = (event.headers, bytearray())
            case events.DataReceived():
                self._requests[event.stream_id][1].extend(event.data)
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case events.TrailersReceived():
                self._server.internet.seen.append(("trailer", event.headers))
            case events.StreamEnded():
                self._answer(event.stream_id, *self._requests.pop(event.stream_id))
            case events.StreamReset():
                self._bodies.pop(event.stream_id, None)

    def _answer(self, stream_id, headers, body):
        fields = dict(headers)
        path = fields[b":path"]
        if path == b"/events":
            self._h2.send_headers(stream_id, [(":status", "200")])
            self._h2.send_data(stream_id, b"data: 0\n\n")
            return
        if path.startswith(b"/big/"):
            size = int(path.rpartition(b"/")[2]) * len(MIB)
            head = [(":status", "200"), ("content-length", str(size))]
            frames = itertools.repeat(MIB[:_FRAME_BYTES], size // _FRAME_BYTES)
        else:
            head, content = self._ask_site(headers, body)
            frames = iter(lambda: content.read(_FRAME_BYTES), b"")
        self._h2.send_headers(stream_id, head)
        self._bodies[stream_id] = (next(frames, b""), frames)

    def _ask_site(self, headers, body):
        fields = dict(headers)
        lines = [
            b"%s %s HTTP/1.1" % (fields[b":method"], fields[b":path"]),
            b"Host: " + fields[b":authority"],
            b"Content-Length: %d" % len(body),
            *(name.title() + b": " + value for name, value in headers if name[:1] != b":"),
        ]
        request = b"\r\n".join([*lines, b"", body])
        answer = _InMemory((self._connection, request), self._address, self._server).wfile
        answer.seek(0)
        return [(":status", answer.readline().split()[1]), *parse_headers(answer).items()], answer

    def _send_some(self, stream_id):
        """Returns whether the stream could send more at once."""
        data, frames = self._bodies.pop(stream_id)
        for _ in range(16):
            if not data:
                self._h2.end_stream(stream_id)
                return False
            if (room := self._h2.local_flow_control_window(stream_id)) <= 0:
                break
            self._h2.send_data(stream_id, data[:room])
            data = data[room:] or next(frames, b"")
        self._bodies[stream_id] = (data, frames)
        return room > 0
