"""The parsers that a guest or a tenant feeds, under Hypothesis. `make soak` runs more cases."""

import asyncio
import ssl
from contextlib import suppress

import dns.message
import h11
import httptools
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandlot_shared.domain.egress.entries import BadEntry, parse_entry, parse_host
from sandlot_shared.domain.egress.rules import Rules
from sandlot_shared.protocol.wire import NetworkPolicy
from sandlot_worker.egress.gateway import dns as naming
from sandlot_worker.egress.gateway import requests
from sandlot_worker.egress.gateway.guest import Guest
from sandlot_worker.egress.gateway.sniff import HelloReader, kind_of
from tests.support import count

pytestmark = pytest.mark.soak

fuzz = settings(max_examples=count(500, 50_000), deadline=None, database=None, derandomize=True)


def from_pieces(*pieces):
    empty = pieces[0][:0]
    noise = st.binary(max_size=3) if isinstance(empty, bytes) else st.text(max_size=3)
    return st.lists(st.sampled_from(pieces) | noise, max_size=8).map(empty.join)


def mutations_of(whole, *pieces):
    def apply(edits):
        data = whole
        for at, cut, text in edits:
            data = data[:at] + text + data[at + cut :]
        return data

    text = st.sampled_from(pieces) | st.binary(max_size=2)
    edit = st.tuples(st.integers(0, len(whole)), st.integers(0, 3), text)
    return st.lists(edit, max_size=3).map(apply)


def client_hello(name, *protocols):
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(protocols)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


HELLO = client_hello("allowed.test", "http/1.1")
REQUESTS = mutations_of(
    b"POST /path HTTP/1.1\r\nHost: allowed.test\r\nContent-Length: 0\r\nA: b\r\n\r\n",
    *(b"\r\n", b"\n", b"\r", b" ", b"\t", b":", b"@", b"\r\nHost: forbidden.test"),
    *(b"\r\nTransfer-Encoding: chunked", b"http://forbidden.test/", b"\r\nConnection: host"),
)


class Seen:
    """What another parser, Node's, makes of a request."""

    def __init__(self, data):
        self.hosts, self.target, self.is_request = [], b"", False
        with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
            httptools.HttpRequestParser(self).feed_data(data)

    def on_url(self, part):
        self.target += part

    def on_header(self, name, value):
        self.hosts += [value] * (name.lower() == b"host")

    def on_headers_complete(self):
        self.is_request = True


@fuzz
@given(
    from_pieces("a", "É", ".", "*.", ":", "/", "443", "https://", "10.0.0.0", "/8", "xn--", "。")
)
def test_an_entry_is_refused_or_has_a_stable_form(text):
    with suppress(BadEntry):
        entry = parse_entry(text)
        assert str(entry).isascii()
        try:
            assert parse_entry(str(entry)) == entry
        except BadEntry as error:
            raise AssertionError(entry) from error


@fuzz
@given(REQUESTS)
def test_a_request_that_passes_names_the_checked_host_and_no_other(data):
    guest = h11.Connection(h11.SERVER)
    guest.receive_data(data)
    with suppress(h11.RemoteProtocolError, requests.InvalidRequest):
        if isinstance(request := guest.next_event(), h11.Request):
            host = requests.host_of(request, 443)
            seen = Seen(h11.Connection(h11.CLIENT).send(requests.for_upstream(request, [])))
            if seen.is_request:
                assert [parse_host(each.decode().partition(":")[0]) for each in seen.hosts] == [
                    host
                ]
                assert seen.target.startswith(b"/")


@fuzz
@given(REQUESTS)
def test_no_start_of_a_request_is_taken_for_another_protocol(data):
    if Seen(data).is_request:
        assert "other" not in {kind_of(data[:end]) for end in range(len(data) + 1)}


@fuzz
@given(mutations_of(HELLO, b"\0", b"\xff", b"a"), st.integers(0, len(HELLO)))
def test_a_hello_gives_no_name_but_one_that_it_holds(data, end):
    opening = HelloReader().read(data)
    if opening and opening.server_name:
        assert opening.server_name.encode() in data
    whole = end == len(HELLO)
    assert HelloReader().read(HELLO[:end]) == (("tls", "allowed.test", False) if whole else None)


@pytest.mark.parametrize("protocols", [("h2",), ("grpc-exp", "h2"), ("h2c",), ()], ids=str)
def test_a_hello_shows_whether_it_offers_http2_however_it_is_split(protocols):
    whole = client_hello("h2.test", *protocols)
    parts = (whole[at : at + 50] for at in range(5, len(whole), 50))
    split = b"".join(whole[:3] + len(part).to_bytes(2) + part for part in parts)
    assert {HelloReader().read(each).http2 for each in (whole, split)} == {"h2" in protocols}


@fuzz
@given(
    mutations_of(
        dns.message.make_query("forbidden.test", "A", use_edns=0, id=7).to_wire(),
        *(b"\xc0\x0c", b"\0", b"\x3f", b"\x07allowed\x04test\0"),
    ),
    st.booleans(),
)
def test_no_query_for_a_denied_name_gets_an_address_or_goes_upstream(question, over_udp):
    # With no outside, asking upstream would raise.
    guest = Guest("id", Rules(NetworkPolicy("none"), {}), None, lambda _: None)
    if reply := asyncio.run(naming.answer(guest, question, over_udp=over_udp)):
        assert reply[:2] == question[:2] and reply[6:8] == b"\0\0"
