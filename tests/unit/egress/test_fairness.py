import asyncio

import h11

from sandlot_worker.egress.gateway.guest import Guest
from sandlot_worker.egress.gateway.http import HttpPeer


async def test_a_body_in_tiny_chunks_leaves_turns_for_other_guests():
    side = HttpPeer(Guest("id", None, None, None), None, h11.SERVER)
    head = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    side.http.receive_data(head + b"1\r\nx\r\n" * 3000 + b"0\r\n\r\n")
    parsed, longest_run = 0, 0

    async def parse():
        nonlocal parsed
        while not isinstance(await side.receive(), h11.EndOfMessage):
            parsed += 1

    parsing = asyncio.create_task(parse())
    while not parsing.done():
        before = parsed
        await asyncio.sleep(0)
        longest_run = max(longest_run, parsed - before)
    assert parsed == 3001 and longest_run <= 64
