"""A TCP connection to a port in a sandbox."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from sandlot_api import sandbox_client
from sandlot_api.http.caller import Caller
from sandlot_api.ports.hostnames import PortName
from sandlot_shared.protocol import calls


class Tunnel:
    def __init__(self, outgoing: asyncio.Queue[bytes], answers: sandbox_client.Answers) -> None:
        self._outgoing = outgoing
        self._answers = answers
        self._ended = False

    async def send(self, data: bytes) -> None:
        await self._outgoing.put(data)

    async def receive(self) -> bytes:
        """Returns the next bytes, or nothing once the server has closed the connection."""
        if not self._ended and isinstance(answer := await anext(self._answers), calls.Chunk):
            return answer.data
        self._ended = True
        return b""


@asynccontextmanager
async def tunnel_to(caller: Caller, name: PortName) -> AsyncIterator[Tunnel]:
    outgoing: asyncio.Queue[bytes] = asyncio.Queue(1)

    async def upload() -> AsyncIterator[bytes]:
        while True:
            yield await outgoing.get()

    answers = await sandbox_client.call(caller, name.sandbox_id, calls.Connect(name.port), upload())
    async with aclosing(answers):
        yield Tunnel(outgoing, answers)
