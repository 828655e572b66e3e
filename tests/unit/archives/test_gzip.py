import asyncio
import gzip
import random

import pytest

from sandlot_api.e2b.compression import gunzipped
from sandlot_shared.domain.errors import Code, RequestError
from tests.unit.archives.samples import MIB, chunked, gzipped_zeros


@pytest.mark.parametrize("chunk_bytes", [1000, 64 * 1024, 64 * MIB])
async def test_what_fits_comes_out_whole_however_well_it_compresses(chunk_bytes):
    noise = random.Random(0).randbytes(MIB)
    parts = [b"", bytes(20 * MIB), noise + bytes(3 * MIB), b"", b"text" * 99_999]
    whole, body = b"".join(parts), b"".join(gzip.compress(each, 1) for each in parts)
    pieces = [piece async for piece in gunzipped(chunked(body, chunk_bytes), len(whole))]
    assert b"".join(pieces) == whole and max(map(len, pieces)) <= MIB
    with pytest.raises(RequestError, match="expands to more than"):
        [piece async for piece in gunzipped(chunked(body, chunk_bytes), len(whole) - 1)]


@pytest.mark.parametrize("chunk_bytes", [64 * 1024, 64 * MIB])
async def test_a_bomb_is_refused_before_it_is_passed_on_and_the_loop_runs_meanwhile(chunk_bytes):
    passed_bytes = turns = 0

    async def read():
        nonlocal passed_bytes
        async for piece in gunzipped(chunked(gzipped_zeros(10 * 1024), chunk_bytes), 1024 * MIB):
            passed_bytes += len(piece)

    reading = asyncio.create_task(read())
    while not reading.done():
        turns += 1
        await asyncio.sleep(0)
    with pytest.raises(RequestError, match="more than 1024 MiB") as refused:
        await reading
    assert refused.value.code == Code.TOO_LARGE and passed_bytes == 0 and turns > 1000


@pytest.mark.parametrize("size", [4, 32 * MIB])
async def test_a_cut_or_changed_body_is_refused(size):
    body = gzip.compress(bytes(size), 1)
    for bad in (b"", body[:-1], body[:-5] + b"\xff" + body[-4:], body + b"more"):
        with pytest.raises(RequestError, match="gzip"):
            [piece async for piece in gunzipped(chunked(bad), 64 * MIB)]
