"""Clients that cost little CPU, since they share the cores with what they measure."""

import asyncio
import json
import os
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from urllib.parse import urlsplit

import asyncpg

from bench.scale.control_plane import ControlPlane

CLIENTS = 64

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
_WAITING = "SELECT application_name FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
_WAL_BYTES = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint"
_SAMPLE_EVERY_S = 0.02


class Connection:
    """Sends what the SDK sends: each call has an `Idempotency-Key`, and waits for its end."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, key: str):
        self._reader, self._writer, self._key = reader, writer, key

    async def call(self, method: str, target: str, body: object = None) -> dict:
        payload = json.dumps(body).encode() if body else b""
        head = (
            f"{method} {target} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {self._key}\r\n"
            f"Idempotency-Key: {os.urandom(16).hex()}\r\nContent-Length: {len(payload)}\r\n\r\n"
        )
        self._writer.write(head.encode() + payload)
        answer = await self._reader.readuntil(b"\r\n\r\n")
        content = await self._reader.readexactly(int(_LENGTH.findall(answer)[0]))
        assert answer.startswith(b"HTTP/1.1 20"), content
        return json.loads(content)

    async def carry_out(self, method: str, path: str, body: object = None) -> dict:
        operation = await self.call(method, f"{path}?wait=120", body)
        assert operation["state"] == "succeeded", operation
        return operation

    async def create(self) -> str:
        return (await self.carry_out("POST", "/v1/sandboxes"))["sandbox_id"]

    async def delete(self, sandbox_id: str) -> None:
        await self.carry_out("DELETE", f"/v1/sandboxes/{sandbox_id}")


@asynccontextmanager
async def connected(plane: ControlPlane, key: str | None = None) -> AsyncIterator[Connection]:
    address = urlsplit(plane.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    with closing(writer):
        yield Connection(reader, writer, key or plane.api_key)


async def create_and_delete(plane: ControlPlane, seconds: float) -> int:
    """Returns the number of operations."""
    end = time.monotonic() + seconds

    async def client() -> int:
        done = 0
        async with connected(plane) as connection:
            while time.monotonic() < end:
                await connection.delete(await connection.create())
                done += 2
        return done

    return sum(await asyncio.gather(*(client() for _ in range(CLIENTS))))


@dataclass
class Cost:
    """Of some work, added up over its turns."""

    count: int = 0
    wall_s: float = 0
    wal_bytes: int = 0

    def __post_init__(self) -> None:
        self.cpu_s, self.lock_wait_s = Counter[str](), Counter[str]()

    async def add(self, plane: ControlPlane, work: Callable[[], Awaitable[int]]) -> None:
        """`work` returns how many operations it has done."""
        connection, sampler = [await asyncpg.connect(plane.database_url) for _ in range(2)]
        sampling = asyncio.create_task(self._sample_waits(sampler))
        try:
            wal_before = await connection.fetchval(_WAL_BYTES)
            before, began = _cpu_s(plane), time.monotonic()
            self.count += await work()
            self.wall_s += time.monotonic() - began
            self.cpu_s.update({name: used - before[name] for name, used in _cpu_s(plane).items()})
            self.wal_bytes += await connection.fetchval(_WAL_BYTES) - wal_before
        finally:
            sampling.cancel()
            sampler.terminate()
            connection.terminate()

    @property
    def per_s(self) -> float:
        return self.count / self.wall_s

    async def _sample_waits(self, connection: asyncpg.Connection) -> None:
        """A connection that waits for a row or a lock counts for the time since the last look."""
        while True:
            last = time.monotonic()
            await asyncio.sleep(_SAMPLE_EVERY_S)
            for (name,) in await connection.fetch(_WAITING):
                self.lock_wait_s[name] += time.monotonic() - last


def _cpu_s(plane: ControlPlane) -> dict[str, float]:
    return plane.cpu_s() | {"clients": time.process_time()}
