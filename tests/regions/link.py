"""A TCP relay on loopback that a test can cut and heal."""

import asyncio
from contextlib import asynccontextmanager, suppress


class Link:
    def __init__(self, target_port):
        self.port = None
        self.carried = bytearray()
        """What has passed in either direction, once `is_tapped` is set."""
        self.is_tapped = False
        self.loses_answers = False
        self._target_port = target_port
        self._writers = set()
        self._is_refusing = False
        self._is_flowing = asyncio.Event()
        self._is_flowing.set()

    @asynccontextmanager
    async def listening(self):
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        try:
            yield self
        finally:
            server.close()
            self.cut()

    def cut(self):
        """Both ends see their connections close, and new ones too."""
        self._is_refusing = True
        for writer in self._writers:
            writer.transport.abort()
        self._is_flowing.set()

    def stall(self):
        """Neither end sees anything. What they send arrives late, once the link is healed."""
        self._is_flowing.clear()

    def heal(self):
        self._is_refusing = False
        self._is_flowing.set()

    async def _relay(self, reader, writer):
        writers = [writer]
        try:
            with suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection(
                    "127.0.0.1", self._target_port
                )
                writers.append(far_writer)
                if not self._is_refusing:
                    self._writers.update(writers)
                    await asyncio.gather(
                        self._pump(reader, far_writer),
                        self._pump(far_reader, writer, is_answer=True),
                    )
        finally:
            self._writers.difference_update(writers)
            for each in writers:
                each.transport.abort()

    async def _pump(self, reader, writer, is_answer=False):
        with suppress(OSError):
            while data := await reader.read(2**18):
                await self._is_flowing.wait()
                if is_answer and self.loses_answers:
                    continue
                if self.is_tapped:
                    self.carried += data
                writer.write(data)
                await writer.drain()
        await self._is_flowing.wait()
        writer.close()
