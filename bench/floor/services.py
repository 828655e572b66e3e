"""A SKELETON of api, scheduler and worker. Each row and message is a few bytes, and means nothing.

It has those of the real path's commits and JetStream hops that the caller waits for, in the same
order and by the same pool and bus. Of the reads it has one, which stands for the key's check. A
command makes that read, and one round trip to the worker over a connection that is open.
"""

import asyncio
import json
import os
import sys

import uvicorn
import uvloop
from nats.aio.msg import Msg

from sandlot_scheduler.topology import Topology
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import SCHEDULER, worker_name
from sandlot_shared.settings import ControlSettings, load, split_address
from sandlot_shared.store import open_store
from sandlot_shared.store.pool import Pool

_TABLE = """
CREATE TABLE IF NOT EXISTS log (id serial, kind text, is_relayed boolean DEFAULT false);
CREATE INDEX IF NOT EXISTS unrelayed ON log (id) WHERE NOT is_relayed
"""
_CHECK_KEY = "SELECT kind FROM log LIMIT 1"
_APPEND = "INSERT INTO log (kind) VALUES ($1)"
_END_AND_RELAY = """
WITH ended AS (INSERT INTO log VALUES (DEFAULT, 'ended', true))
UPDATE log SET is_relayed = true WHERE NOT is_relayed RETURNING kind
"""
_WORKER = "w"


async def api(database: Pool, bus: Bus) -> None:
    outcomes = await bus.client.subscribe(bus.subjects.stored_event("operation.succeeded"))
    links: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def operate(kind: str) -> None:
        # The outcome of a request that timed out at the start must not end this one early.
        while outcomes.pending_msgs:
            await outcomes.next_msg()
        await database.execute(_APPEND, kind)
        await bus.hint(bus.subjects.appended, kind)
        await outcomes.next_msg(timeout=3)

    async def command() -> None:
        if not links:
            links.append(await asyncio.open_unix_connection(_link_path()))
        ((reader, writer),) = links
        writer.write(b"true\n")
        await reader.readline()

    async def app(scope, receive, send) -> None:
        await database.fetch(_CHECK_KEY)
        kind = scope["path"].removeprefix("/")
        await (command() if kind == "command" else operate(kind))
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    host, port = split_address(os.environ["SANDLOT_LISTEN"])
    config = uvicorn.Config(
        app, host, port, lifespan="off", access_log=False, timeout_keep_alive=600
    )
    await uvicorn.Server(config).serve()


async def scheduler(database: Pool, bus: Bus) -> None:
    subjects = bus.subjects
    await database.execute(_TABLE)
    await Topology(bus).ensure(_WORKER)

    async def relay(hint: Msg) -> None:
        await bus.post(subjects.event("operation.requested"), json.loads(hint.data))

    async def on_request(_: str, kind: str) -> None:
        if kind == "create":
            await database.execute(_APPEND, "placed")
        await bus.post(subjects.orders(_WORKER), kind)

    async def on_report(_: str, kind: str) -> None:
        await database.fetch(_END_AND_RELAY)
        await bus.post(subjects.event("operation.succeeded"), kind)

    await bus.client.subscribe(subjects.appended, cb=relay)
    await asyncio.gather(
        bus.consume(subjects.event_stream, SCHEDULER, str, on_request),
        bus.consume(subjects.report_stream, SCHEDULER, str, on_report),
    )


async def worker(_: Pool, bus: Bus) -> None:
    async def on_order(_: str, kind: str) -> None:
        await bus.post(bus.subjects.reports(_WORKER), kind)

    async def on_link(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async for line in reader:
            writer.write(line)

    async with await asyncio.start_unix_server(on_link, _link_path()):
        await bus.consume(bus.subjects.order_stream, worker_name(_WORKER), str, on_order)


def _link_path() -> str:
    return sys.argv[2]


async def main(role: str) -> None:
    settings = load(ControlSettings)
    await (bus := Bus(settings, role)).connect()
    store = await open_store(settings.database_url, settings.region, patience_s=60)
    await {"api": api, "scheduler": scheduler, "worker": worker}[role](store.pool, bus)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
