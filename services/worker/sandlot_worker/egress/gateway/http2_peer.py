"""One side of an HTTP/2 relay: an h2 connection, with limits on what the peer can make it hold.

Frames are split here and given to h2 one at a time. h2 alone would buffer a frame of 16 MiB before
it checks the length, keep every unknown setting, and drop the open streams at a GOAWAY.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import hpack
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import DenialOfServiceError, ProtocolError, TooManyStreamsError
from h2.settings import SettingCodes, Settings
from h2.stream import H2Stream, StreamState
from hyperframe.exceptions import HyperframeError
from hyperframe.frame import (
    ContinuationFrame,
    DataFrame,
    Frame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    SettingsFrame,
)

from sandlot_worker.egress.gateway.streams import Stream

Fields = Sequence[tuple[bytes, bytes]]

MAX_STREAMS = 256
MAX_HEADER_BYTES = 64 * 1024

# What clients assume of a server until its settings arrive.
_FIRST_MAX_STREAMS = 100
_PREFACE_BYTES = 24
_FRAME_HEADER_BYTES = 9
_END_HEADERS = 0x4
_BULK_BYTES = 4096
_USED_SETTINGS = (
    SettingCodes.INITIAL_WINDOW_SIZE,
    SettingCodes.MAX_CONCURRENT_STREAMS,
    SettingCodes.MAX_FRAME_SIZE,
)
_SENDING = (StreamState.OPEN, StreamState.HALF_CLOSED_REMOTE)
_RECEIVING = (StreamState.OPEN, StreamState.HALF_CLOSED_LOCAL)
_TOO_MANY_HEADERS = f"HTTP/2 headers have at most {MAX_HEADER_BYTES // 1024} KiB"


class Violation(Exception):
    """The peer broke the protocol or a limit, which ends the connection."""

    def __init__(self, rule: str, code: int = ErrorCodes.PROTOCOL_ERROR) -> None:
        super().__init__(rule)
        self.code = code


class _Connection(H2Connection):
    # h2 would remember 65,536 closed streams, in about 10 MiB.
    MAX_CLOSED_STREAMS = 4 * MAX_STREAMS


class _LiteralEncoder(hpack.Encoder):
    """Indexes no header, so a secret is never compressed together with what a guest chose.

    It also leaves out Huffman coding, for which hpack needs time quadratic in a value's length.
    """

    def __init__(self) -> None:
        super().__init__()
        self.header_table_size = 0

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        return super().encode([hpack.NeverIndexedHeaderTuple(*each) for each in headers], huffman)


@dataclass
class _Queue:
    """What a stream has yet to send, once the peer's window allows it."""

    data: bytearray = field(default_factory=bytearray)
    ended: bool = False
    trailers: Fields = ()
    then_reset: bool = False


def is_bulk(frame: memoryview) -> bool:
    """Whether the frame's cost is mostly that of copying its data."""
    return frame[3] == DataFrame.type and len(frame) >= _BULK_BYTES


class Http2Peer:
    """Sending on a stream that is closed, or was never opened, does nothing."""

    def __init__(self, stream: Stream, *, is_guest: bool) -> None:
        self.stream = stream
        # While this is false, h2 answers the peer's pings. Otherwise `receive` returns them.
        self.passes_pings = False
        self.queued_bytes = 0
        self._queues: dict[int, _Queue] = {}
        self._dequeued = asyncio.Event()
        self._unsplit = b""
        self._unsent = bytearray()
        self._preface_left = _PREFACE_BYTES if is_guest else 0
        self._header_block_bytes = 0
        self._closed = False
        # `requests` validates a request, and can refuse its stream alone. The guest validates a
        # response.
        config = H2Configuration(
            client_side=not is_guest,
            validate_inbound_headers=False,
            normalize_inbound_headers=False,
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
        )
        self._h2 = _Connection(config)
        self._h2.encoder = _LiteralEncoder()
        self._h2.local_settings = settings = Settings(
            client=not is_guest,
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.MAX_CONCURRENT_STREAMS: _FIRST_MAX_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
            },
        )
        self._h2.initiate_connection()
        # h2 ends the connection at its limit, so it gets the highest that is ever announced.
        settings.max_concurrent_streams = MAX_STREAMS
        settings.acknowledge()

    def split(self, chunk: bytes) -> Iterator[memoryview]:
        """Yields each frame that the chunk completes."""
        if self._preface_left:
            preface, chunk = chunk[: self._preface_left], chunk[self._preface_left :]
            self._preface_left -= len(preface)
            self._parse(preface)
        data = memoryview(self._unsplit + chunk)
        while len(data) >= _FRAME_HEADER_BYTES:
            if (length := int.from_bytes(data[:3])) > self._h2.max_inbound_frame_size:
                raise Violation("not valid HTTP/2: FrameTooLargeError", ErrorCodes.FRAME_SIZE_ERROR)
            if len(data) < (end := _FRAME_HEADER_BYTES + length):
                break
            yield data[:end]
            data = data[end:]
        self._unsplit = bytes(data)

    def receive(self, frame: memoryview) -> Sequence[events.Event | PingFrame | GoAwayFrame]:
        kind = frame[3]
        if self._header_block_bytes or kind in (HeadersFrame.type, ContinuationFrame.type):
            self._header_block_bytes += len(frame)
            if self._header_block_bytes > MAX_HEADER_BYTES:
                raise Violation(_TOO_MANY_HEADERS, ErrorCodes.ENHANCE_YOUR_CALM)
            if frame[4] & _END_HEADERS:
                self._header_block_bytes = 0
        elif kind in (SettingsFrame.type, PingFrame.type, GoAwayFrame.type):
            match parsed := _parse_frame(frame):
                case SettingsFrame(settings=given):
                    parsed.settings = {key: given[key] for key in _USED_SETTINGS if key in given}
                    frame = memoryview(parsed.serialize())
                case GoAwayFrame():
                    return [parsed]
                case PingFrame() if self.passes_pings:
                    return [parsed]
        received = self._parse(frame)
        for event in received:
            if isinstance(event, events.StreamReset):
                self._drop_queue(event.stream_id)
            elif isinstance(event, events.ResponseReceived):
                # The guest checks a response's length. h2 would end the whole connection for a
                # wrong one, and for a 304 that has a Content-Length.
                self._h2.streams[event.stream_id]._expected_content_length = None
            elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
                for stream_id in list(self._queues):
                    self._dequeue(stream_id)
        return received

    @property
    def max_streams(self) -> int:
        return min(self._h2.remote_settings.max_concurrent_streams, MAX_STREAMS)

    @property
    def has_room_for_a_stream(self) -> bool:
        return not self._closed and self._h2.open_outbound_streams < self.max_streams

    @property
    def stream_ids(self) -> list[int]:
        return list(self._h2.streams)

    def open_stream(self, stream_id: int, headers: Fields, *, end: bool) -> None:
        self._h2.send_headers(stream_id, headers, end)

    def send_headers(self, stream_id: int, headers: Fields, *, end: bool) -> None:
        if self._stream(stream_id, _SENDING):
            self._h2.send_headers(stream_id, headers, end)

    def send_data(self, stream_id: int, data: bytes, *, end: bool, trailers: Fields = ()) -> None:
        """Sends what the peer's window allows, and queues the rest."""
        if not self._stream(stream_id, _SENDING):
            return
        if not (trailers or stream_id in self._queues) and len(data) <= self._room(stream_id):
            self._h2.send_data(stream_id, data, end)
            return
        queue = self._queues.setdefault(stream_id, _Queue())
        queue.data += data
        queue.ended, queue.trailers = end, trailers
        self.queued_bytes += len(data) + _size(trailers)
        self._dequeue(stream_id)

    def reset(self, stream_id: int, code: int) -> None:
        queue = self._queues.get(stream_id)
        if queue and queue.ended and code == ErrorCodes.NO_ERROR:
            # This only tells the peer to stop sending. The message before it is whole.
            queue.then_reset = True
        elif self._stream(stream_id, (*_SENDING, *_RECEIVING)):
            self._drop_queue(stream_id)
            self._h2.reset_stream(stream_id, code)

    def send_frame(self, frame: Frame) -> None:
        """Sends a frame of which h2 need not know, after all that was sent so far."""
        self._unsent += self._h2.data_to_send() + frame.serialize()

    def announce_max_streams(self, count: int) -> None:
        self.send_frame(SettingsFrame(settings={SettingCodes.MAX_CONCURRENT_STREAMS: count}))

    def go_away(self, code: int, reason: str) -> None:
        """Tells the peer to open no more streams. Those that it has opened may have been served."""
        last = self._h2.HIGHEST_ALLOWED_STREAM_ID
        self.send_frame(GoAwayFrame(0, last, code, reason.encode()))

    def match_window(self, target: "Http2Peer", stream_id: int) -> None:
        """Lets this peer send as much as `target` will take: on a stream, or with 0 in all."""
        if self._closed:
            return
        if not stream_id:
            missing = target._h2.outbound_flow_control_window - self._h2.inbound_flow_control_window
        elif (ours := self._stream(stream_id, _RECEIVING)) and (
            theirs := target._stream(stream_id, _SENDING)
        ):
            queued = len(queue.data) if (queue := target._queues.get(stream_id)) else 0
            missing = theirs.outbound_flow_control_window - queued
            missing -= ours.inbound_flow_control_window
        else:
            return
        if missing > 0:
            self._h2.increment_flow_control_window(missing, stream_id or None)

    def unsent_bytes(self) -> int:
        self._unsent += self._h2.data_to_send()
        return len(self._unsent)

    def flush(self) -> None:
        """Hands all frames to the connection. If that is broken, its reader finds out."""
        data = self._h2.data_to_send()
        if self._unsent:
            data, self._unsent = bytes(self._unsent + data), bytearray()
        if data:
            with suppress(OSError):
                self.stream.post(data)

    async def wait_until_queued(self, at_most_bytes: int) -> None:
        while self.queued_bytes > at_most_bytes:
            self._dequeued.clear()
            await self._dequeued.wait()

    def close(self) -> None:
        """Drops what is queued, and closes every stream."""
        self._closed = True
        for stream_id in list(self._queues):
            self._drop_queue(stream_id)

    def _parse(self, data: bytes | memoryview) -> list[events.Event]:
        try:
            return self._h2.receive_data(data)
        except ProtocolError as error:
            # Drop h2's own GOAWAY, which gives no reason. The error's message is left out too,
            # since it may quote a header, which must not reach an event.
            self._h2.clear_outbound_data_buffer()
            self.close()
            rule = {
                DenialOfServiceError: _TOO_MANY_HEADERS,
                TooManyStreamsError: f"an HTTP/2 connection has at most {MAX_STREAMS} streams",
            }.get(type(error), f"not valid HTTP/2: {type(error).__name__}")
            raise Violation(rule, error.error_code) from None

    def _stream(self, stream_id: int, states: tuple[StreamState, ...]) -> H2Stream | None:
        stream = None if self._closed else self._h2.streams.get(stream_id)
        return stream if stream and stream.state_machine.state in states else None

    def _room(self, stream_id: int) -> int:
        """The size of the largest DATA frame that can be sent now."""
        return min(self._h2.local_flow_control_window(stream_id), self._h2.max_outbound_frame_size)

    def _dequeue(self, stream_id: int) -> None:
        queue = self._queues[stream_id]
        while (size := min(len(queue.data), self._room(stream_id))) > 0:
            self._h2.send_data(stream_id, bytes(queue.data[:size]))
            del queue.data[:size]
            self.queued_bytes -= size
            self._dequeued.set()
        if queue.data:
            return
        if queue.trailers:
            self._h2.send_headers(stream_id, queue.trailers, end_stream=True)
        elif queue.ended:
            self._h2.end_stream(stream_id)
        self._drop_queue(stream_id)
        if queue.then_reset:
            self.reset(stream_id, ErrorCodes.NO_ERROR)

    def _drop_queue(self, stream_id: int) -> None:
        if queue := self._queues.pop(stream_id, None):
            self.queued_bytes -= len(queue.data) + _size(queue.trailers)
            self._dequeued.set()


def _parse_frame(data: memoryview) -> Frame:
    try:
        frame, _ = Frame.parse_frame_header(data[:_FRAME_HEADER_BYTES])
        frame.parse_body(data[_FRAME_HEADER_BYTES:])
    except HyperframeError as error:
        raise Violation(f"not valid HTTP/2: {type(error).__name__}") from None
    return frame


def _size(fields: Fields) -> int:
    """As HPACK counts it, with 32 bytes for each field."""
    return sum(len(name) + len(value) + 32 for name, value in fields)
