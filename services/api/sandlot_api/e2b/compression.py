"""Bodies that may be gzipped."""

import zlib
from collections.abc import AsyncIterator

from sandlot_api.inputs import invalid

_GZIP = 16 + zlib.MAX_WBITS
_CHUNK_BYTES = 256 * 1024


async def gunzipped(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """In bounded pieces, however far a chunk expands."""
    inflater = zlib.decompressobj(_GZIP)
    try:
        async for chunk in chunks:
            while chunk:
                if inflater.eof:
                    inflater = zlib.decompressobj(_GZIP)
                yield inflater.decompress(chunk, _CHUNK_BYTES)
                chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error as error:
        raise invalid("the body", f"is not valid gzip ({error})") from None
    if not inflater.eof:
        raise invalid("the body", "ends before its gzip stream does")


async def gunzipped_if_so(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    first = await anext(chunks, b"")

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    async for chunk in gunzipped(whole()) if first.startswith(b"\x1f\x8b") else whole():
        yield chunk
