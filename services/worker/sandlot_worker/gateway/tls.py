"""TLS over a stream. uvloop's own drops what it has buffered if the peer closes while it waits."""

import asyncio
import ssl
from contextlib import suppress
from typing import Self

from sandlot_worker.gateway.streams import TcpStream

_HANDSHAKE_TIMEOUT_S = 30
_RECORD_BYTES = 16 * 1024


class TlsStream:
    def __init__(self, tcp: TcpStream, context: ssl.SSLContext, server_name: str | None) -> None:
        self._tcp = tcp
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        self._ended = False

    @classmethod
    async def over(
        cls, tcp: TcpStream, context: ssl.SSLContext, server_name: str | None = None
    ) -> Self:
        """With `server_name` we are the client."""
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
            # Many servers close without a word. HTTP's own framing tells if something is missing.
            except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
                self._ended = True
        return b"".join(records)

    async def write(self, *chunks: bytes) -> None:
        for chunk in filter(None, chunks):
            self._tls.write(chunk)
        await self._tcp.write(self._outgoing.read())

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
