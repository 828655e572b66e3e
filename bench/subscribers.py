"""Create beside 500 subscribers, who each get every event of its tenant."""

import asyncio
import json
import multiprocessing
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

import httpx
import uvloop

from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox

SUBSCRIBERS = 500
_TURNS = 3
_QUIET_S = 0.4


def measure(samples: Samples, stack: Stack, rounds: int) -> None:
    for _ in range(_TURNS):
        for count in (0, 1, SUBSCRIBERS):
            with _attached(samples, stack, count):
                for _ in range(max(rounds // _TURNS, 1)):
                    _time_creates(samples, stack, f"{count} subscribers")
    many = f"{SUBSCRIBERS} subscribers"
    samples.compare(f"{many}: create", "0 subscribers: create", at_most=1.2)
    samples.compare(f"{many}: create amid events", "0 subscribers: create amid events")


def _time_creates(samples: Samples, stack: Stack, label: str) -> None:
    """Times one create on a quiet stack, and one while the events of a pause and a wake go out."""
    _settle(stack)
    with samples.timing(f"{label}: create") as lap, Sandbox.create(client=stack.client) as first:
        lap()
        _settle(stack)
        first.pause()
        first.wake()
        time.sleep(random.uniform(0, 0.15))
        with (
            samples.timing(f"{label}: create amid events") as lap,
            Sandbox.create(client=stack.client),
        ):
            lap()


def _settle(stack: Stack) -> None:
    time.sleep(_QUIET_S)
    stack.wait_for_pool()


@contextmanager
def _attached(samples: Samples, stack: Stack, count: int) -> Iterator[None]:
    ours, theirs = multiprocessing.Pipe()
    arguments = (theirs, stack.url, stack.api_key, stack.client.event_cursor(), count)
    (readers := multiprocessing.Process(target=_subscribe, args=arguments, daemon=True)).start()
    # Otherwise `recv` would block for ever if the readers' process died.
    theirs.close()
    ours.recv()
    yield
    _settle(stack)
    ours.send("enough")
    delays_ms = ours.recv()
    readers.join()
    assert len({len(each) for each in delays_ms}) <= 1, (
        "some subscribers got fewer events than others"
    )
    for delay_ms in (each for of_one in delays_ms for each in of_one):
        samples.add(f"{count} subscribers: sandbox.created, until delivered", delay_ms)


def _subscribe(pipe, url: str, key: str, cursor: str, count: int) -> None:
    """Keeps the raw bytes and parses them at the end, since it shares the CPUs with the stack."""
    address, received = httpx.URL(url), [[] for _ in range(count)]
    request = (
        f"GET /v1/events?cursor={cursor} HTTP/1.1\r\nHost: api\r\n"
        f"Accept: text/event-stream\r\nAuthorization: Bearer {key}\r\n\r\n"
    )

    async def read(reader, chunks):
        while data := await reader.read(2**16):
            chunks.append((time.time(), data))

    async def run():
        held = []
        for chunks in received:
            reader, writer = await asyncio.open_connection(address.host, address.port)
            writer.write(request.encode())
            assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
            held.append((writer, asyncio.create_task(read(reader, chunks))))
        pipe.send("attached")
        await asyncio.to_thread(pipe.recv)

    uvloop.run(run())
    pipe.send([list(_delays_ms(each)) for each in received])


def _delays_ms(chunks) -> Iterator[float]:
    rest = b""
    for at, data in chunks:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: ") and b'"type":"sandbox.created"' in line:
                yield (at - datetime.fromisoformat(json.loads(line[6:])["time"]).timestamp()) * 1000
