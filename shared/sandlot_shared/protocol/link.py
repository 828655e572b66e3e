"""The link from the api to a worker: one TCP connection for each call into a sandbox.

A frame is a four-byte length and a MessagePack message. Closing the connection cancels the call,
and TCP's own flow control keeps a slow reader from filling anyone's memory.
"""

import asyncio
from typing import TypeVar

import msgspec

from sandlot_shared.protocol import calls

VERSION = 4
# A command may carry a whole request body; all else is far smaller.
MAX_FRAME_BYTES = 4 * 1024 * 1024
_LENGTH_BYTES = 4

T = TypeVar("T")


class Opening(msgspec.Struct, frozen=True):
    token: bytes
    sandbox_id: str
    call: calls.Call
    traceparent: str | None = None
    version: int = 1
    """A worker refuses a version above its own."""


def version_for(call: calls.Call) -> int:
    """A worker would ignore a field that it does not know, and do the call in the wrong place."""
    if isinstance(call, calls.StartCommand):
        return 3 if call.service else 2 if call.session else 1
    if isinstance(call, calls.FileCall):
        return 4 if call.options.drive is not None else 3 if call.options.service else 1
    return 1


OPENING = msgspec.msgpack.Decoder(Opening)
ANSWER: msgspec.msgpack.Decoder[calls.Answer | calls.Refused | calls.Moved] = (
    msgspec.msgpack.Decoder(calls.Answer | calls.Refused | calls.Moved)
)
UPLOAD: msgspec.msgpack.Decoder[calls.Chunk | calls.Entry | calls.Done] = msgspec.msgpack.Decoder(
    calls.Chunk | calls.Entry | calls.Done
)


class LinkBroken(Exception):
    pass


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def post(self, message: msgspec.Struct) -> None:
        """Sends without flow control, so use it only for small messages at a bounded rate."""
        body = msgspec.msgpack.encode(message)
        self._writer.writelines((len(body).to_bytes(_LENGTH_BYTES), body))

    async def send(self, message: msgspec.Struct) -> None:
        try:
            self.post(message)
            await self._writer.drain()
        except (OSError, RuntimeError) as error:
            # uvloop raises RuntimeError for a write to a transport that has closed.
            raise LinkBroken(repr(error)) from None

    async def receive(self, decoder: msgspec.msgpack.Decoder[T]) -> T:
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            if length > MAX_FRAME_BYTES:
                raise LinkBroken(f"a frame of {length} bytes")
            return decoder.decode(await self._reader.readexactly(length))
        except (OSError, EOFError, msgspec.DecodeError) as error:
            raise LinkBroken(repr(error)) from None

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Closes without flushing, because the peer may never read again."""
        self._writer.transport.abort()
