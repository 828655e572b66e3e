"""The HTTP/2 relay between two h2 connections, over socket pairs."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager, suppress

import hpack
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe import frame as frames
from hypothesis import given, settings
from hypothesis import strategies as st

from sandlot_shared.domain.egress.rules import Rules
from sandlot_shared.protocol.wire import Injection, NetworkPolicy
from sandlot_worker.egress.gateway import messages
from sandlot_worker.egress.gateway.checks import RequestChecker
from sandlot_worker.egress.gateway.guest import Guest
from sandlot_worker.egress.gateway.http2 import MAX_QUEUED_BYTES, Http2Relay
from sandlot_worker.egress.gateway.http2_peer import MAX_HEADER_BYTES, MAX_STREAMS
from sandlot_worker.egress.gateway.streams import TcpStream
from tests.support import count

POLICY = NetworkPolicy(
    "allowlist", allow=("allowed.test",), inject=(Injection("allowed.test", "key", "X-Key"),)
)
OK = [(":status", "200")]
WINDOW, MIB = 65535, 2**20


def request(*more, authority="allowed.test"):
    return [
        (":method", "POST"),
        (":scheme", "https"),
        (":authority", authority),
        (":path", "/"),
        *more,
    ]


class End:
    """The guest or the server. It grants no window unless a test does."""

    def __init__(self, stream, client_side):
        self.stream, self.events, self.raw = stream, [], b""
        config = H2Configuration(client_side, validate_outbound_headers=False)
        self.h2 = H2Connection(config)
        self.h2.initiate_connection()

    def flush(self, *raw_frames):
        self.stream.post(self.h2.data_to_send() + b"".join(each.serialize() for each in raw_frames))

    def seen(self, kind):
        return [each for each in self.events if isinstance(each, kind)]

    def body(self, stream_id):
        return b"".join(e.data for e in self.seen(events.DataReceived) if e.stream_id == stream_id)

    async def until(self, kind, number=1):
        self.flush()
        while len(self.seen(kind)) < number:
            data = await self.stream.read()
            assert data, self.events
            self.raw += data
            self.events += self.h2.receive_data(data)
            self.flush()
        return self.seen(kind)[number - 1]

    async def until_bytes(self, wanted):
        while wanted not in self.raw:
            data = await self.stream.read()
            assert data, self.raw
            self.raw += data

    def send(self, stream_id, size):
        """Sends as much of `size` as the window allows, and returns how much that is."""
        size = min(size, self.h2.local_flow_control_window(stream_id))
        for at in range(0, size, 16384):
            self.h2.send_data(stream_id, bytes(min(16384, size - at)))
        self.flush()
        return size

    def grant(self, size, stream_id=None):
        self.h2.increment_flow_control_window(size, stream_id)


class Link:
    def __init__(self, guest_streams, server_streams):
        self.denials, self.fetches = [], 0
        self.guest, self.server = End(guest_streams[0], True), End(server_streams[0], False)
        self.gateway_streams = guest_streams[1], server_streams[1]
        self.sandbox = Guest("id", Rules(POLICY, {}), None, self._handle)
        checker = RequestChecker(self.sandbox, "allowed.test", 443, "allowed.test")
        relay = Http2Relay(self.sandbox, guest_streams[1], checker, None, server_streams[1])
        self.relaying = asyncio.create_task(relay.run())

    def _handle(self, message):
        if isinstance(message, messages.WantSecrets):
            self.fetches += 1
            secrets = {"key": f"secret-{self.fetches}"}
            asyncio.get_running_loop().call_soon(self.sandbox.set_secrets, secrets)
        else:
            self.denials.append(message.event.rule)

    async def settle(self):
        """A ping passes from end to end, so all that was sent before it has then arrived."""
        for sender, receiver in ((self.guest, self.server), (self.server, self.guest)):
            sender.h2.ping(bytes(8))
            sender.flush()
            await receiver.until(events.PingReceived, len(receiver.seen(events.PingReceived)) + 1)

    async def open(self, *stream_ids):
        for stream_id in stream_ids:
            self.guest.h2.send_headers(stream_id, request())
        await self.settle()
        for stream_id in stream_ids:
            self.server.h2.send_headers(stream_id, OK)
        await self.settle()


@asynccontextmanager
async def linked():
    pairs = [[await TcpStream.of(each) for each in socket.socketpair()] for _ in range(2)]
    link = Link(*pairs)
    try:
        yield link
    finally:
        link.relaying.cancel()
        for each in (*pairs[0], *pairs[1]):
            each.abort()
        with suppress(asyncio.CancelledError):
            await link.relaying


@pytest.fixture
async def link():
    async with linked() as made:
        await made.settle()
        yield made


async def let_it_run():
    for _ in range(2000):
        await asyncio.sleep(0)


async def test_each_stream_is_checked_and_a_denial_ends_that_stream_alone(link):
    link.guest.h2.send_headers(1, request())
    link.guest.h2.send_headers(3, request(authority="forbidden.test"))
    link.guest.send(3, 30_000)
    link.guest.h2.send_headers(5, request())
    await link.settle()
    assert [each.stream_id for each in link.server.seen(events.RequestReceived)] == [1, 5]
    assert link.guest.body(3).startswith(b"Sandlot denied forbidden.test:443")
    assert link.denials == ["no allow entry matches"]
    # The data of the denied stream has cost the others no window.
    assert link.guest.h2.local_flow_control_window(5) == WINDOW


async def test_a_secret_is_never_indexed_and_is_fetched_after_its_request_came(link):
    for stream_ids in ((1, 3), (5,)):
        for stream_id in stream_ids:
            link.guest.h2.send_headers(stream_id, request(("x-key", "mine")))
        await link.settle()
    sent = [each.headers[4:] for each in link.server.seen(events.RequestReceived)]
    assert sent == [[(b"x-key", b"secret-%d" % number)] for number in (1, 1, 2)]
    assert all(isinstance(header, hpack.NeverIndexedHeaderTuple) for (header,) in sent)
    assert not link.server.h2.decoder.header_table.dynamic_entries


@pytest.mark.parametrize("direction", ["download", "upload"])
async def test_a_sender_gets_the_readers_window_and_an_unread_stream_stops_no_other(
    link, direction
):
    sender, reader = (link.server, link.guest)[:: 1 if direction == "download" else -1]
    await link.open(1, 3)
    reader.grant(MIB)
    reader.grant(1000, 3)
    await link.settle()
    await link.settle()
    assert (sender.send(1, MIB), sender.send(3, MIB)) == (WINDOW, WINDOW + 1000)
    await link.settle()
    reader.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: WINDOW + 5})
    reader.grant(7, 3)
    await link.settle()
    await link.settle()
    assert (sender.send(1, MIB), sender.send(3, MIB)) == (5, 12)
    await link.settle()
    assert (len(reader.body(1)), len(reader.body(3))) == (WINDOW + 5, WINDOW + 1012)


async def test_padding_costs_no_window(link):
    await link.open(1)
    link.guest.h2.send_data(1, b"x", pad_length=200)
    await link.settle()
    assert link.guest.h2.local_flow_control_window(1) == WINDOW - 1


@pytest.mark.parametrize("stall", ["takes its window back", "stops reading"])
async def test_little_is_held_for_a_guest_that(link, stall):
    await link.open(1)
    link.guest.grant(64 * MIB)
    link.guest.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 64 * MIB})
    await link.settle()
    if stall == "takes its window back":
        link.guest.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
        await link.settle()
    assert link.server.send(1, 16 * MIB) == 16 * MIB
    link.server.h2.end_stream(1)
    link.server.flush()
    await let_it_run()
    # The rest is in the two socket pairs, and in the buffers of their readers.
    assert link.server.stream.unsent_bytes > 16 * MIB - MAX_QUEUED_BYTES - 3 * MIB
    link.guest.grant(16 * MIB, 1)
    await link.guest.until(events.StreamEnded)
    assert len(link.guest.body(1)) == 16 * MIB


async def test_a_queued_answer_arrives_whole_after_the_server_has_reset_and_left(link):
    link.guest.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 10})
    await link.open(1)
    link.server.send(1, 50_000)
    link.server.h2.send_headers(1, [("grpc-status", "0")], end_stream=True)
    link.server.h2.reset_stream(1)
    link.server.flush()
    await link.server.stream.flush_and_close()
    await let_it_run()
    link.guest.h2.send_headers(3, request())
    assert (await link.guest.until(events.StreamReset)).error_code == ErrorCodes.REFUSED_STREAM
    link.guest.grant(WINDOW, 1)
    assert (await link.guest.until(events.StreamReset, 2)).error_code == ErrorCodes.NO_ERROR
    assert len(link.guest.body(1)) == 50_000
    assert link.guest.seen(events.TrailersReceived)[0].headers == [(b"grpc-status", b"0")]
    await link.relaying


async def test_resets_pass_with_their_code_and_early_hints_pass(link):
    await link.open(1, 3)
    link.guest.h2.reset_stream(1, ErrorCodes.CANCEL)
    link.server.h2.reset_stream(3, ErrorCodes.HTTP_1_1_REQUIRED)
    link.guest.h2.send_headers(5, request())
    await link.settle()
    link.server.h2.send_headers(5, [(":status", "103")])
    await link.settle()
    assert link.server.seen(events.StreamReset)[0].error_code == ErrorCodes.CANCEL
    assert link.guest.seen(events.StreamReset)[0].error_code == ErrorCodes.HTTP_1_1_REQUIRED
    assert link.guest.seen(events.InformationalResponseReceived)


async def test_a_response_with_a_length_and_no_body_passes(link):
    link.guest.h2.send_headers(1, request(), end_stream=True)
    await link.settle()
    link.server.h2.send_headers(1, [(":status", "304"), ("content-length", "9")])
    link.server.h2.end_stream(1)
    link.server.flush()
    # h2 would refuse it, so this reads the bytes.
    await link.guest.until_bytes(frames.DataFrame(1, flags=["END_STREAM"]).serialize())


async def test_a_stream_goes_on_after_the_servers_goaway(link):
    await link.open(1)
    goaway = frames.GoAwayFrame(0, 1, additional_data=b"deploying")
    link.server.flush(goaway, frames.DataFrame(1, b"the end", flags=["END_STREAM"]))
    # h2 would take nothing after a GOAWAY, so this reads the bytes.
    await link.guest.until_bytes(b"the end")
    assert goaway.serialize() in link.guest.raw


async def test_the_guest_learns_the_servers_limit_of_streams_and_is_held_to_it(link):
    link.server.h2.update_settings({SettingCodes.MAX_CONCURRENT_STREAMS: 1})
    link.server.flush()
    await let_it_run()
    for stream_id in (1, 3):
        link.guest.h2.send_headers(stream_id, request())
    refused = await link.guest.until(events.StreamReset)
    assert (refused.stream_id, refused.error_code) == (3, ErrorCodes.REFUSED_STREAM)
    assert link.guest.h2.remote_settings.max_concurrent_streams == 1


async def test_neither_push_nor_extended_connect_is_offered(link):
    link.server.h2.update_settings({SettingCodes.ENABLE_CONNECT_PROTOCOL: 1})
    await link.open(1)
    assert not link.guest.h2.remote_settings.enable_connect_protocol
    assert not link.server.h2.remote_settings.enable_push
    link.server.flush(frames.PushPromiseFrame(1, 2, b"\x82", flags=["END_HEADERS"]))
    ended = await link.guest.until(events.ConnectionTerminated)
    assert ended.additional_data.startswith(b"Sandlot could not reach allowed.test:443")
    assert not link.guest.seen(events.PushedStreamReceived) and not link.denials


def block(stream_id, headers, *flags):
    data = hpack.Encoder().encode([(*each, True) for each in headers], huffman=False)
    return frames.HeadersFrame(stream_id, data, flags=["END_HEADERS", *flags])


BOMB = hpack.Encoder().encode([("a", "b" * 4000)] * 20)
VIOLATIONS = {
    "many streams": (
        [block(2 * n + 1, request()) for n in range(MAX_STREAMS + 1)],
        f"at most {MAX_STREAMS} streams",
    ),
    "a long header block": (
        [frames.HeadersFrame(1), *[frames.ContinuationFrame(1, bytes(MAX_HEADER_BYTES // 4))] * 4],
        "at most 64 KiB",
    ),
    "a short block that expands": (
        [frames.HeadersFrame(1, BOMB, flags=["END_HEADERS"])],
        "at most 64 KiB",
    ),
    "empty continuations": (
        [frames.HeadersFrame(1), *[frames.ContinuationFrame(1)] * 100],
        "not valid HTTP/2",
    ),
    "a ping within a header block": ([frames.HeadersFrame(1), frames.PingFrame()], "not valid"),
    "a large frame": ([frames.DataFrame(1, bytes(16385))], "FrameTooLarge"),
    "data beyond the window": (
        [block(1, request()), *[frames.DataFrame(1, bytes(16384))] * 4],
        "FlowControl",
    ),
    "a body beyond its length": (
        [block(1, request(("content-length", "1"))), frames.DataFrame(1, b"GET /")],
        "InvalidBodyLength",
    ),
    "trailers before the body's end": (
        [block(1, request(("content-length", "9"))), block(1, [("a", "b")], "END_STREAM")],
        "shorter than its Content-Length",
    ),
}


@pytest.mark.parametrize("name", VIOLATIONS)
async def test_a_violation_ends_the_connection_with_its_rule(link, name):
    sent, rule = VIOLATIONS[name]
    link.server.h2.update_settings({SettingCodes.MAX_CONCURRENT_STREAMS: 1000})
    await link.settle()
    link.guest.flush(*sent)
    await link.relaying
    assert rule in link.denials[0]
    await link.guest.until_bytes(rule.encode())


FLOODS = {
    "pings": lambda _: [frames.PingFrame()],
    "settings": lambda n: [frames.SettingsFrame(settings={100 + n: 1, 4: n})],
    "resets": lambda n: [block(2 * n + 1, request()), frames.RstStreamFrame(2 * n + 1, 8)],
    "unknown frames": lambda _: [frames.ExtensionFrame(0xEE, 0)],
}


@pytest.mark.parametrize("name", FLOODS)
async def test_a_flood_leaves_turns_for_other_guests(link, name):
    steps, longest_run, throttle = 0, 0, link.sandbox.throttle

    async def counting():
        nonlocal steps
        await throttle()
        steps += 1

    link.sandbox.throttle = counting
    flood = [frame for number in range(300) for frame in FLOODS[name](number)]
    link.guest.flush(*flood)
    while steps < len(flood):
        before = steps
        await asyncio.sleep(0)
        longest_run = max(longest_run, steps - before)
    assert longest_run <= 64 and not link.relaying.done()


async def test_costly_work_on_many_connections_leaves_turns_for_other_guests():
    sandbox = Guest("id", None, None, None)

    async def work():
        await sandbox.throttle()
        with sandbox.metered():
            time.sleep(0.05)

    working = [asyncio.create_task(work()) for _ in range(4)]
    await asyncio.sleep(0)
    first_turn = sum(each.done() for each in working)
    await asyncio.gather(*working)
    assert first_turn == 1


FIELDS = st.lists(
    st.tuples(
        st.sampled_from(
            [":authority", ":path", ":scheme", ":status", "host", "Host", "a", "a\nhost"]
        ),
        st.sampled_from(
            ["allowed.test", "forbidden.test", "/", "100", "a\r\nhost: forbidden.test"]
        ),
    ),
    max_size=2,
)
STREAM_IDS = st.sampled_from([1, 2, 3, 5])
FRAMES = st.lists(
    st.builds(
        lambda stream_id, before, after, end: block(
            stream_id, [*before, *request(*after)], *["END_STREAM"] * end
        ).serialize(),
        *(STREAM_IDS, FIELDS, FIELDS, st.booleans()),
    )
    | st.builds(
        lambda kind, flags, stream_id, body: (
            len(body).to_bytes(3) + bytes([kind, flags]) + stream_id.to_bytes(4) + body
        ),
        st.integers(0, 11),
        st.sampled_from([0, 1, 4, 5, 8, 0x24]),
        st.just(0) | STREAM_IDS,
        st.sampled_from([b"", b"\x88", b"\0\0\0\1", b"\x7f\xff\xff\xff", b"\0\4\0\0\0\0", bytes(8)])
        | st.binary(max_size=9),
    ),
    max_size=5,
)


@pytest.mark.soak
@settings(max_examples=count(200, 20_000), deadline=None, database=None, derandomize=True)
@given(FRAMES, st.booleans())
def test_no_frames_crash_the_relay_or_name_another_host_to_the_server(sent, by_guest):
    async def run():
        async with linked() as link:
            await link.open(1)
            sender = link.guest if by_guest else link.server
            sender.stream.post(b"".join(sent))
            sender.stream.end_writing()
            await link.relaying
            link.gateway_streams[1].end_writing()
            while by_guest and (data := await link.server.stream.read()):
                # The relay encodes no header with Huffman's code.
                link.server.raw += data
            for name in (b":authority", b"host", b"\x11"):
                assert name + b"\x0eforbidden.test" not in link.server.raw
            assert b"host: forbidden" not in link.server.raw

    asyncio.run(run())
