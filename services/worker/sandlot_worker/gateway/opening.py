"""What the first bytes of a guest's connection are. Nothing here does I/O."""

import re
import ssl
from contextlib import suppress
from typing import Literal, NamedTuple

# A ClientHello, or the first line of a request.
MAX_OPENING_BYTES = 32 * 1024

Kind = Literal["tls", "http", "other", "unknown"]

_TLS_RECORDS = range(0x14, 0x18)
_METHOD = re.compile(rb"[A-Za-z0-9!#$%&'*+.^_`|~-]+(\s|\Z)")
# Wider than what we pass on, since it must cover all that a lenient server would take.
_REQUEST_LINE = re.compile(rb"\sHTTP/|\A\S+\s+(/|\S{0,16}://)", re.IGNORECASE)


class Opening(NamedTuple):
    kind: Kind
    server_name: str | None = None


def kind_of(data: bytes) -> Kind:
    """`other` is what no web server takes for TLS or HTTP, whichever bytes follow."""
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
    """Has OpenSSL parse a ClientHello, and stops the handshake once it has named its server."""

    def __init__(self) -> None:
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.sni_callback = self._note
        self._name: str | None = None

    def read(self, data: bytes) -> Opening | None:
        """None if more is needed."""
        self._name, incoming = None, ssl.MemoryBIO()
        incoming.write(data)
        with suppress(ssl.SSLError):
            try:
                self._context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
            except ssl.SSLWantReadError:
                return None
        return Opening("tls", self._name)

    def _note(self, _connection: object, name: str | None, _context: object) -> int:
        self._name = name
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR
