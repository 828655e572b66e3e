"""TLS for intercepted connections: certificates for their hosts, and TLS over a `TcpStream`."""

import asyncio
import os
import ssl
import time
from contextlib import suppress
from functools import lru_cache
from typing import Self

from sandlot_shared.domain.egress.entries import Host
from sandlot_shared.runtime.authority import Issuer
from sandlot_worker.egress.gateway.streams import TcpStream

HTTP1, HTTP2 = "http/1.1", "h2"

_REMEMBERED_HOSTS = 1024
_RENEW_AFTER_S = 24 * 3600
_HANDSHAKE_TIMEOUT_S = 30
_RECORD_BYTES = 16 * 1024


class Certificates:
    """Issues and caches a server certificate for each host that the gateway intercepts."""

    def __init__(self, issuer: Issuer) -> None:
        self._issuer = issuer
        self._cached = lru_cache(_REMEMBERED_HOSTS)(self._make)

    def context_for(self, host: Host, preferred: str = HTTP1) -> ssl.SSLContext:
        """The guest gets the `preferred` version of HTTP, unless it offers only the other."""
        return self._cached(host, preferred, time.time() // _RENEW_AFTER_S)

    def _make(self, host: Host, preferred: str, _period: float) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([HTTP2, HTTP1] if preferred == HTTP2 else [HTTP1, HTTP2])
        context.num_tickets = 0
        # OpenSSL loads a key only from a file.
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(self._issuer.chain_and_key(host))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


class TlsStream:
    """Used instead of uvloop's TLS, which drops buffered data if the peer closes meanwhile."""

    def __init__(self, tcp: TcpStream, context: ssl.SSLContext, server_name: str | None) -> None:
        self._tcp = tcp
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        self._ended = False

    @classmethod
    async def over(
        cls, tcp: TcpStream, context: ssl.SSLContext, server_name: str | None = None
    ) -> Self:
        """Does the handshake: as the client if `server_name` is given, or else as the server."""
        stream = cls(tcp, context, server_name)
        async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
            while True:
                try:
                    stream._tls.do_handshake()
                    return stream
                except ssl.SSLWantReadError:
                    pass
                finally:
                    stream._post()
                await stream._fill()

    @property
    def is_quiet(self) -> bool:
        return self._tcp.is_quiet and not (self._ended or self._incoming.pending)

    @property
    def has_ended(self) -> bool:
        return self._tcp.has_ended

    @property
    def unsent_bytes(self) -> int:
        return self._tcp.unsent_bytes

    @property
    def protocol(self) -> str:
        """The version of HTTP that the handshake chose."""
        return self._tls.selected_alpn_protocol() or HTTP1

    async def read(self) -> bytes:
        records: list[bytes] = []
        while not (records or self._ended):
            try:
                while record := self._tls.read(_RECORD_BYTES):
                    records.append(record)
                self._ended = True
            except ssl.SSLWantReadError:
                self._post()
                if not records:
                    await self._fill()
            # Many servers close without a TLS close_notify. HTTP's own framing shows whether data
            # is missing.
            except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
                self._ended = True
        return b"".join(records)

    async def write(self, *chunks: bytes) -> None:
        for chunk in filter(None, chunks):
            self._tls.write(chunk)
        await self._tcp.write(self._outgoing.read())

    def post(self, data: bytes) -> None:
        self._tls.write(data)
        self._post()

    async def drain(self) -> None:
        await self._tcp.drain()

    def end_writing(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        self._post()
        self._tcp.end_writing()

    def _post(self) -> None:
        if self._outgoing.pending:
            self._tcp.post(self._outgoing.read())

    async def _fill(self) -> None:
        if data := await self._tcp.read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()
