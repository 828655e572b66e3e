"""Detects a connection's protocol and SNI from its first bytes, without consuming them."""

import asyncio
import re
import socket
import ssl
import struct
from contextlib import suppress
from io import BytesIO
from ipaddress import IPv4Address
from typing import Literal, NamedTuple

# The limit on a ClientHello, or on the first line of a request.
MAX_OPENING_BYTES = 32 * 1024

Kind = Literal["tls", "http", "other", "unknown"]

_TLS_RECORDS = range(0x14, 0x18)
_METHOD = re.compile(rb"[A-Za-z0-9!#$%&'*+.^_`|~-]+(\s|\Z)")
# This matches more than the relay accepts, because it must catch all that a lenient server would
# take for HTTP.
_REQUEST_LINE = re.compile(rb"\sHTTP/|\A\S+\s+(/|\S{0,16}://)", re.IGNORECASE)
_HTTP2_PREFACE = b"PRI * HTTP/2"
# The type, flags and stream of the SETTINGS frame with which an HTTP/2 server begins.
_HTTP2_GREETING = re.compile(rb"\0\0.\x04\0{5}", re.DOTALL)
_ALPN_EXTENSION = b"\0\x10"
# Real clients send a few records, and about twenty extensions.
_MAX_HELLO_PARTS = 64
_SO_ORIGINAL_DST = 80
# Each peek parses all bytes so far, and a guest could send them one at a time.
_MAX_PEEKS = 64
_HELLO_TIMEOUT_S = 30


class Opening(NamedTuple):
    """What a connection's first bytes show: the protocol, and for TLS the SNI."""

    kind: Kind
    server_name: str | None = None
    http2: bool = False
    """Whether the ClientHello offers HTTP/2, or without TLS, whether the bytes are HTTP/2."""


def kind_of(data: bytes) -> Kind:
    """Classifies the first bytes. `unknown` means that more are needed.

    `other` means that no web server would take them for TLS or HTTP, whatever follows.
    """
    if not data:
        return "unknown"
    if data[0] in _TLS_RECORDS:
        return "unknown" if len(data) < 2 else "tls" if data[1] < 0x10 else "other"
    if data[0] & 0x80:
        # A hello in SSL 2's framing.
        return "unknown" if len(data) < 4 else "tls" if data[2:4] == b"\x01\x03" else "other"
    line, ended, _ = data.lstrip().partition(b"\n")
    if line and not _METHOD.match(line):
        return "other"
    if _REQUEST_LINE.search(line):
        return "http"
    if ended:
        return "other"
    return "unknown" if len(data) < MAX_OPENING_BYTES else "http"


class HelloReader:
    """Has OpenSSL parse a ClientHello, and aborts the handshake once the SNI is known."""

    def __init__(self) -> None:
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.sni_callback = self._note
        self._name: str | None = None

    def read(self, data: bytes) -> Opening | None:
        """Returns None if the ClientHello is incomplete."""
        self._name, incoming = None, ssl.MemoryBIO()
        incoming.write(data)
        with suppress(ssl.SSLError):
            try:
                self._context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
            except ssl.SSLWantReadError:
                return None
        return Opening("tls", self._name, _offers_http2(data))

    def _note(self, _connection: object, name: str | None, _context: object) -> int:
        self._name = name
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR


_hellos = HelloReader()


def _offers_http2(data: bytes) -> bool:
    """Looks for `h2` in a ClientHello's ALPN list, which the ssl module does not show.

    No rule depends on this. It only decides what the server is offered.
    """
    records, parts = BytesIO(data), list[bytes]()
    while len(parts) < _MAX_HELLO_PARTS and records.read(3):
        parts.append(_read_vector(records, 2))
    # Skip the header, version and random, then the session id, ciphers and compression methods.
    hello = BytesIO(b"".join(parts)[38:])
    for length_bytes in (1, 2, 1):
        _read_vector(hello, length_bytes)
    extensions = BytesIO(_read_vector(hello, 2))
    for _ in range(_MAX_HELLO_PARTS):
        kind, content = extensions.read(2), _read_vector(extensions, 2)
        if kind == _ALPN_EXTENSION:
            return b"\x02h2" in content
    return False


def _read_vector(data: BytesIO, length_bytes: int) -> bytes:
    return data.read(int.from_bytes(data.read(length_bytes)))


def original_destination(guest: socket.socket) -> tuple[IPv4Address, int]:
    """The address and port that the guest dialed, before nftables redirected it."""
    port, address = struct.unpack("!2xH4s8x", guest.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16))
    return IPv4Address(address), port


async def peek(guest: socket.socket, timeout_s: float) -> Opening:
    data = b""
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s) as deadline:
                for _ in range(_MAX_PEEKS):
                    # The socket then counts as readable only once it has more, or has ended.
                    guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(data) + 1)
                    await first_readable(guest)
                    earlier, data = data, guest.recv(MAX_OPENING_BYTES, socket.MSG_PEEK)
                    if (kind := kind_of(data)) in ("http", "other") or data == earlier:
                        break
                    if kind == "tls":
                        if hello := _hellos.read(data):
                            return hello
                        if kind_of(earlier) != "tls":
                            deadline.reschedule(_now() + _HELLO_TIMEOUT_S)
    finally:
        guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return Opening(kind_of(data), http2=data.startswith(_HTTP2_PREFACE))


def has_spoken(guest: socket.socket) -> bool:
    try:
        guest.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return False
    return True


def greets_in_http2(server: socket.socket) -> bool:
    with suppress(OSError):
        return bool(_HTTP2_GREETING.match(server.recv(9, socket.MSG_PEEK)))
    return False


async def first_readable(*sockets: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    for each in sockets:
        loop.add_reader(each.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        for each in sockets:
            loop.remove_reader(each.fileno())


def _now() -> float:
    return asyncio.get_running_loop().time()
