"""A SKELETON of api, scheduler and worker. Each row and message is a few bytes, and means nothing.

It has the real path's commits and JetStream hops, in the same order, and of its reads only the
relay's.
"""

import asyncio
import os
import sys

import asyncpg
import nats
import tenacity
import uvicorn
import uvloop
from nats.js.api import RePublish

from sandlot_shared.settings import split_address
from sandlot_shared.store import open_store

_TABLE = """
CREATE TABLE IF NOT EXISTS log (id serial, kind text, is_relayed boolean DEFAULT false);
CREATE INDEX IF NOT EXISTS unrelayed ON log (id) WHERE NOT is_relayed
"""
_APPEND = "INSERT INTO log (kind) VALUES ($1)"
_RELAY = "UPDATE log SET is_relayed = true WHERE NOT is_relayed RETURNING kind"
_patiently = tenacity.retry(wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(60))


async def api(database: asyncpg.Pool, bus: nats.NATS) -> None:
    outcomes = await bus.subscribe("stored.ended")

    async def app(scope, receive, send) -> None:
        # The outcome of a request that timed out at the start must not end this one early.
        while outcomes.pending_msgs:
            await outcomes.next_msg()
        await database.execute(_APPEND, scope["path"].removeprefix("/"))
        await bus.publish("appended")
        await outcomes.next_msg(timeout=3)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    host, port = split_address(os.environ["SANDLOT_LISTEN"])
    config = uvicorn.Config(
        app, host, port, lifespan="off", access_log=False, timeout_keep_alive=600
    )
    await uvicorn.Server(config).serve()


async def scheduler(database: asyncpg.Pool, bus: nats.NATS) -> None:
    jetstream = bus.jetstream()
    await database.execute(_TABLE)
    repeat = RePublish(src="events.>", dest="stored.>")
    await jetstream.add_stream(name="events", subjects=["events.>"], republish=repeat)
    for name in ("orders", "reports"):
        await jetstream.add_stream(name=name, subjects=[name])

    async def relay(_: object = None) -> None:
        for (kind,) in await database.fetch(_RELAY):
            if kind != "placed":
                subject = "events.ended" if kind == "ended" else "events.requested"
                await jetstream.publish(subject, kind.encode())

    async def on_request(kind: bytes) -> None:
        if kind == b"create":
            await database.execute(_APPEND, "placed")
        await jetstream.publish("orders")

    async def on_report(_: bytes) -> None:
        await database.execute(_APPEND, "ended")
        await relay()

    await bus.subscribe("appended", cb=relay)
    await asyncio.gather(
        _consume(bus, "events.requested", on_request), _consume(bus, "reports", on_report)
    )


async def worker(_: asyncpg.Pool, bus: nats.NATS) -> None:
    jetstream = bus.jetstream()
    await _consume(bus, "orders", lambda _: jetstream.publish("reports"))


async def _consume(bus: nats.NATS, subject: str, handle) -> None:
    subscription = await _patiently(bus.jetstream().pull_subscribe)(subject, "floor")
    while True:
        try:
            (message,) = await subscription.fetch(1, timeout=2)
        except TimeoutError:
            continue
        await handle(message.data)
        await message.ack()


async def main(role: str) -> None:
    credentials = os.environ["SANDLOT_NATS_CREDENTIALS_FILE"]
    bus = await nats.connect(os.environ["SANDLOT_NATS_URL"], user_credentials=credentials)
    store = await open_store(os.environ["SANDLOT_DATABASE_URL"], "local", patience_s=60)
    await {"api": api, "scheduler": scheduler, "worker": worker}[role](store.pool, bus)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
