"""Decompresses gzipped bodies. gzip expands up to a thousandfold, so the output is limited."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from zlib_ng import zlib_ng

from sandlot_api.http.inputs import invalid
from sandlot_shared.domain.errors import Code, RequestError

_GZIP = 16 + zlib_ng.MAX_WBITS
_INPUT_BYTES = 16 * 1024
_OUTPUT_BYTES = 256 * 1024
_SUSPECT_RATIO = 50
_LOOK_AHEAD_BYTES = 16 * 1024**2

# All uploads share one thread, so together they use at most one core.
_thread = ThreadPoolExecutor(1, "gunzip")


class _Inflater:
    """Decompresses one gzip stream, or several that follow each other."""

    def __init__(self, max_bytes: int) -> None:
        self.read_bytes = self.written_bytes = 0
        self.stream = zlib_ng.decompressobj(_GZIP)
        self._max_bytes = max_bytes
        self._unread = deque[bytes]()

    def feed(self, chunk: bytes) -> None:
        # Split the input, because zlib copies the unconsumed part on every call.
        starts = range(0, len(chunk), _INPUT_BYTES)
        self._unread.extend(chunk[start : start + _INPUT_BYTES] for start in starts)

    def copy(self) -> "_Inflater":
        twin = _Inflater(self._max_bytes)
        twin.written_bytes, twin._unread = self.written_bytes, self._unread.copy()
        if not self.stream.eof:
            twin.stream = self.stream.copy()  # type: ignore[attr-defined]
        return twin

    async def drain(self, piece_bytes: int) -> AsyncIterator[bytes]:
        loop = asyncio.get_running_loop()
        while self._unread:
            if piece := await loop.run_in_executor(_thread, self._inflate, piece_bytes):
                yield piece

    def _inflate(self, piece_bytes: int) -> bytes:
        parts, room, stop_at = [], piece_bytes, self.read_bytes + _OUTPUT_BYTES
        while self._unread and room and self.read_bytes < stop_at:
            if self.stream.eof:
                self.stream = zlib_ng.decompressobj(_GZIP)
            try:
                parts.append(self.stream.decompress(data := self._unread.popleft(), room))
            except zlib_ng.error as error:  # type: ignore[misc]
                raise invalid("the body", f"is not valid gzip ({error})") from None
            rest = self.stream.unused_data if self.stream.eof else self.stream.unconsumed_tail
            if rest:
                self._unread.appendleft(rest)
            self.read_bytes += len(data) - len(rest)
            room -= len(parts[-1])
        self.written_bytes += piece_bytes - room
        if self.written_bytes > self._max_bytes:
            why = f"the body expands to more than {self._max_bytes // 1024**2} MiB"
            raise RequestError(Code.TOO_LARGE, why)
        return b"".join(parts)


async def gunzipped(chunks: AsyncIterator[bytes], max_bytes: int) -> AsyncIterator[bytes]:
    """Yields the decompressed body in pieces of bounded size, however far a chunk expands."""
    inflater = _Inflater(max_bytes)
    async for chunk in chunks:
        inflater.feed(chunk)
        is_counted = False
        async for piece in inflater.drain(_OUTPUT_BYTES):
            if not is_counted and inflater.written_bytes > _SUSPECT_RATIO * inflater.read_bytes:
                is_counted = True
                await _look_ahead(inflater, chunks)
            yield piece
    if not inflater.stream.eof:
        raise invalid("the body", "ends before its gzip stream does")


async def _look_ahead(inflater: _Inflater, chunks: AsyncIterator[bytes]) -> None:
    """Decompresses ahead without keeping the output.

    Counting is much faster than writing, so a gzip bomb is refused before it fills a disk.
    """
    counter, held_bytes = inflater.copy(), 0
    while True:
        async for _ in counter.drain(4 * _OUTPUT_BYTES):
            pass
        if held_bytes >= _LOOK_AHEAD_BYTES or (chunk := await anext(chunks, None)) is None:
            return
        held_bytes += len(chunk)
        inflater.feed(chunk)
        counter.feed(chunk)


async def gunzipped_if_so(chunks: AsyncIterator[bytes], max_bytes: int) -> AsyncIterator[bytes]:
    first, whole = await peek(chunks)
    async for chunk in gunzipped(whole, max_bytes) if first.startswith(b"\x1f\x8b") else whole:
        yield chunk


async def peek(chunks: AsyncIterator[bytes]) -> tuple[bytes, AsyncIterator[bytes]]:
    """Returns the first chunk, and an iterator over all chunks including the first."""
    first = await anext(chunks, b"")

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return first, whole()
