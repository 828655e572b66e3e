"""What an earlier release has accepted, or a later one writes, stops no reader of the history."""

import asyncio
import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

from sandlot_shared.bus import subjects
from sandlot_shared.bus.sizes import SERVER_PAYLOAD_BYTES
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import BuildOptions, BuildOutput, Failure
from sandlot_shared.domain.placement import GiveUpWaiting, Place
from sandlot_shared.domain.recipes import Recipe, Step
from sandlot_shared.domain.template.commands import Build
from sandlot_shared.protocol.messages import ActivityBatch, ActivityEvent
from sandlot_shared.protocol.subscriptions import Filter
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.config import tenants, webhooks
from sandlot_shared.store.log import history
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from sandlot_shared.store.projections.templates import TEMPLATES
from sandlot_shared.store.state import workers
from tests.api_fixtures import WAIT, succeeded
from tests.bus.conftest import until
from tests.bus.test_queue import queued
from tests.store.samples import STATUS

OPENED = "127.0.0.2"
RECEIVERS_LIMIT_BYTES = 100_000


def recipe_of(size_bytes):
    return Recipe(steps=(Step(1, "RUN", "x" * size_bytes),))


@pytest.fixture
def receiver():
    events = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if fits := len(body) <= RECEIVERS_LIMIT_BYTES:
                events.append(json.loads(body))
            self.send_response(200 if fits else 413)
            self.end_headers()

    with ThreadingHTTPServer((OPENED, 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://{OPENED}:{server.server_port}", events
        server.shutdown()


async def event_of_exactly(store, tenant_id, size_bytes):
    """Its size as a whole `Recorded`."""
    probe = await queued(store, tenant_id, recipe=recipe_of(1))
    first = (await history.scan(store, tenant_id, Filter(sandbox_id=probe), limit=1)).events[0]
    overhead = len(msgspec.json.encode(history.decoded(first))) - 1
    return await queued(store, tenant_id, recipe=recipe_of(size_bytes - overhead))


async def test_every_reader_gets_past_huge_and_unknown_events(
    region, servers, store, bus, receiver
):
    tenant_id, (url, delivered) = await tenants.ensure_tenant(store, "acme"), receiver
    token = await tenants.set_stream(store, tenant_id, Filter())
    with_header = await event_of_exactly(store, tenant_id, 1_048_552)
    huge = await queued(store, tenant_id, recipe=recipe_of(2 * SERVER_PAYLOAD_BYTES))
    await store.pool.execute(
        """
        INSERT INTO events (stream_id, version, tenant_id, type, schema_version, at, data) VALUES
            ('sbnewer', 1, $1, 'sandbox.teleported', 1, now(), '{"to": "Mars"}'),
            ('sbnewer', 2, $1, 'sandbox.paused', 2, now(), '{"for": "ever"}'),
            ('sbnewer', 3, $1, 'operation.requested', 1, now(), '{"kind": 7}')
        """,
        tenant_id,
    )
    credentials = servers.credentials(subjects.scheduler_permissions(store.region))
    settings = {
        "nats_tenants_credentials_file": credentials,
        "webhook_private_cidrs": OPENED,
    }
    copies = await bus.client.subscribe(bus.subjects.tenant_events(token))
    async with region(**settings) as running:
        api = running.api
        await webhooks.put(store, running.key, tenant_id, "all", url, Filter(), None)
        (await api.post("/v1/webhooks/all/replay")).raise_for_status()
        last = succeeded(await api.post("/v1/sandboxes", params=WAIT))["sandbox_id"]

        async def all_have_it():
            return any(each["subject"] == last for each in delivered)

        await until(all_have_it)
        copied = []
        while not copied or copied[-1]["subject"] != last:
            copied.append(json.loads((await copies.next_msg(timeout=60)).data))
        for events in delivered, copied:
            assert len(events) >= len(copied)
            assert [e["id"] for e in events[: len(copied)]] == [e["id"] for e in copied]
            by_id = {each["id"]: each for each in events}
            assert by_id["sbnewer-1"]["data"] == {"to": "Mars"}
            assert by_id["sbnewer-2"]["dataschema"] == "urn:sandlot:event:sandbox.paused:2"
            for sandbox_id in with_header, huge:
                (whole,) = (await api.get(by_id[f"{sandbox_id}-1"]["dataref"])).json()["items"]
                assert whole["id"] == f"{sandbox_id}-1"
                assert len(whole["data"]["spec"]["recipe"]["steps"][0]["text"]) > 10**6
        await until(lambda: is_drained(bus))


async def is_drained(bus):
    info = await bus.jetstream.consumer_info(bus.subjects.event_stream, subjects.SCHEDULER)
    return not (info.num_pending or info.num_ack_pending)


@pytest.mark.parametrize("was_placed", [False, True])
async def test_a_build_whose_order_does_not_fit_ends_with_the_cause(region, store, was_placed):
    tenant_id = await tenants.ensure_tenant(store, "acme")
    template_id, operation_id = (new_id(k, store.region) for k in (Kind.TEMPLATE, Kind.OPERATION))
    options = BuildOptions(recipe=recipe_of(1_047_000))
    build = Build(template_id, tenant_id, "any", operation_id, None, options)
    await append(store, TEMPLATES, template_id, build)
    if was_placed:
        await workers.record_heartbeat(store, "w", STATUS, live=True)
        await append(store, TEMPLATES, template_id, Place(operation_id, "w"))
    async with region(slots=1) as running:
        error = (await running.api.get(f"/v1/operations/{operation_id}", params=WAIT)).json()[
            "error"
        ]
        assert error["code"] == "build_failed"
        assert "the bus carries at most" in error["message"]
        succeeded(await running.api.post("/v1/sandboxes", params=WAIT))


async def test_an_end_too_large_for_the_bus_still_wakes_whoever_waits(region, store):
    async with region(slots=0) as running:
        created = (await running.api.post("/v1/sandboxes")).json()
        waiting = asyncio.create_task(
            running.api.get(f"/v1/operations/{created['id']}", params={"wait": 3600})
        )
        await running.api.get("/v1/sandboxes")
        failure = Failure(Cause.NO_CAPACITY, "x" * SERVER_PAYLOAD_BYTES)
        await append(store, SANDBOXES, created["sandbox_id"], GiveUpWaiting(failure, True))
        assert (await waiting).json()["error"]["message"] == failure.message


async def test_activity_that_cannot_be_stored_costs_only_itself(region, store, bus):
    async with region() as running:
        box = succeeded(await running.api.post("/v1/sandboxes", params=WAIT))["sandbox_id"]
        now = datetime.now(UTC)
        items = [
            ActivityEvent(str(n), box, now, BuildOutput(text)) for n, text in enumerate("a\0b")
        ]
        await bus.store(bus.subjects.activity("w"), ActivityBatch(items))
        query = "SELECT string_agg(data->>'text', '' ORDER BY id) = 'ab' FROM activity"
        await until(lambda: store.pool.fetchval(query))
