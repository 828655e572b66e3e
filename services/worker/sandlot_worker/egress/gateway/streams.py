"""TCP connections as streams of chunks. asyncio's streams would copy each byte twice more."""

import asyncio
import socket
from collections import deque
from typing import Protocol, Self, cast

_UNREAD_BYTES = 64 * 1024


class Stream(Protocol):
    @property
    def is_quiet(self) -> bool:
        """Whether there is nothing to read, not even the end of the stream."""

    @property
    def has_ended(self) -> bool:
        """Whether the peer has closed its side, though some of its data may be unread."""

    @property
    def unsent_bytes(self) -> int: ...

    async def read(self) -> bytes:
        """Returns the next chunk, or no bytes at the end of the stream."""

    async def write(self, *chunks: bytes) -> None: ...

    def post(self, data: bytes) -> None:
        """Writes without waiting."""

    async def drain(self) -> None:
        """Waits until little is unsent, or the connection is lost."""

    def end_writing(self) -> None: ...


class TcpStream(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.lost = asyncio.Event()
        self._chunks: deque[bytes] = deque()
        self._unread_bytes = 0
        self._ended = False
        self._broken = False
        self._wrote_end = False
        self._paused = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()

    @classmethod
    async def of(cls, connection: socket.socket) -> Self:
        """Takes ownership of the socket. Closing `connection` afterwards has no effect."""
        own = socket.socket(fileno=connection.detach())
        return (await asyncio.get_running_loop().create_connection(cls, sock=own))[1]

    @property
    def is_quiet(self) -> bool:
        return not (self._chunks or self._ended)

    @property
    def has_ended(self) -> bool:
        return self._ended

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    async def read(self) -> bytes:
        while self.is_quiet:
            self._readable.clear()
            await self._readable.wait()
        if not self._chunks:
            if self._broken:
                raise ConnectionResetError("the connection was reset")
            return b""
        chunk = self._chunks.popleft()
        self._unread_bytes -= len(chunk)
        if self._paused and not self._chunks and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()
        return chunk

    async def write(self, *chunks: bytes) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError("the connection is closed")
        for chunk in chunks:
            self.post(chunk)
        await self.drain()

    async def drain(self) -> None:
        await self._writable.wait()

    def post(self, data: bytes) -> None:
        if not (self._transport.is_closing() or self._wrote_end):
            self._transport.write(data)

    def end_writing(self) -> None:
        if not (self._transport.is_closing() or self._wrote_end):
            self._wrote_end = True
            self._transport.write_eof()

    async def flush_and_close(self) -> None:
        self._transport.close()
        await self.lost.wait()

    def abort(self) -> None:
        if not self.lost.is_set():
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._chunks.append(data)
        self._unread_bytes += len(data)
        self._readable.set()
        if len(self._chunks) > 1 and self._unread_bytes > _UNREAD_BYTES and not self._paused:
            self._paused = True
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self._ended = True
        self._readable.set()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._broken = exc is not None and not self._ended
        self._ended = True
        for event in (self.lost, self._readable, self._writable):
            event.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()


async def copy(source: Stream, target: Stream) -> None:
    while chunk := await source.read():
        await target.write(chunk)
    target.end_writing()
