"""From a commit to JetStream, and from there to a consumer."""

import asyncio
import dataclasses
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import msgspec
import pytest
from msgspec.structs import replace

from sandlot_scheduler.delivery.relay import Relay
from sandlot_scheduler.delivery.topology import Topology
from sandlot_shared.bus.events import EventPublisher
from sandlot_shared.bus.subjects import SCHEDULER
from sandlot_shared.domain.events import BuildOutput, Recorded
from sandlot_shared.store.log import outbox
from tests.store.steps import create, request
from tests.vm_fixtures import eventually

NEVER_S = 3600


@asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.fixture
def publishing(store, bus):
    """The same database, for a committer that publishes."""
    return dataclasses.replace(store, publisher=EventPublisher(bus))


async def stored_events(bus):
    name = bus.subjects.event_stream
    count = (await bus.jetstream.stream_info(name)).state.messages
    messages = [await bus.jetstream.get_msg(name, number + 1) for number in range(count)]
    return [msgspec.json.decode(each.data, type=Recorded) for each in messages]


async def test_a_committer_publishes_its_events_as_they_are_stored(publishing, bus):
    await request(publishing, await create(publishing), "delete")
    await bus.client.flush()
    published = await stored_events(bus)
    numbered = await outbox.pending(publishing, 100)
    assert published == [replace(each, position=0) for each in numbered] != []


async def test_the_relay_sends_only_what_the_committer_did_not(store, publishing, bus):
    relayed = []
    relay = Relay(store, bus, Topology(bus), NEVER_S, [relayed.extend])
    first = await create(store)
    sent = await bus.client.subscribe(bus.subjects.event())
    async with running(relay.run()):
        await eventually(lambda: len(relayed) == 2)
        second = await create(publishing)
        await eventually(lambda: len(relayed) == 4)
    await bus.client.flush()
    assert sent.pending_msgs == 4
    stored = [(each.stream_id, each.position) for each in await stored_events(bus)]
    assert stored == [(first, 1), (first, 2), (second, 0), (second, 0)]


async def test_racing_relays_store_and_announce_each_event_once(store, publishing, bus):
    relayed = []
    relays = [Relay(store, bus, Topology(bus), 0.01, [relayed.extend]) for _ in range(2)]
    async with running(relays[0].run()), running(relays[1].run()):
        ids = [await create(each) for each in [store, publishing] * 10]
        # Twice, so that some appends meet a conflict.
        await asyncio.gather(*(request(publishing, each, "delete") for each in sorted(ids * 2)))
        total = await store.pool.fetchval("SELECT count(*) FROM events")
        await eventually(lambda: len(relayed) >= total)
    assert sorted(each.position for each in relayed) == list(range(1, total + 1))
    assert sorted(e.id for e in await stored_events(bus)) == sorted(e.id for e in relayed)


async def test_a_relay_hurries_only_for_a_tenant_that_is_followed(store, publishing, bus):
    relayed, asked, followed = [], [], set()

    def is_followed(tenant_id):
        asked.append(tenant_id)
        return tenant_id in followed

    relay = Relay(store, bus, Topology(bus), NEVER_S, [relayed.extend], is_followed)
    await create(store)
    async with running(relay.run()):
        await eventually(lambda: len(relayed) == len(asked) == 2)
        await create(publishing)
        await eventually(lambda: len(asked) == 4)
        assert await store.pool.fetchval("SELECT numbered_position FROM cell") == 2
        followed.add("tn")
        await create(publishing)
        await eventually(lambda: len(relayed) == 6)


async def test_an_append_succeeds_without_the_bus(publishing, bus):
    await bus.close()
    sandbox_id = await create(publishing)
    assert {each.stream_id for each in await outbox.pending(publishing, 100)} == {sandbox_id}


async def test_a_publisher_does_not_wait_for_a_server_that_reads_nothing(bus):
    event = BuildOutput("x" * 60_000)
    recorded = [Recorded(0, "sb", n, "tn", datetime.now(UTC), None, event) for n in range(1, 201)]
    with pytest.MonkeyPatch.context() as patch:
        may_drain = asyncio.Event()
        patch.setattr(bus.client._transport, "drain", may_drain.wait)
        async with asyncio.timeout(60):
            await EventPublisher(bus).publish(recorded)
        may_drain.set()
    await bus.client.flush()
    assert 0 < len(await stored_events(bus)) < len(recorded)


async def test_a_consumer_takes_no_more_than_it_can_hold_and_then_all_the_rest(bus):
    stream, taken, may_end = bus.subjects.report_stream, [], asyncio.Event()

    async def handle(_, number):
        taken.append(number)
        await may_end.wait()

    for number in range(100):
        await bus.store(bus.subjects.reports("w"), number)
    async with running(bus.consume(stream, SCHEDULER, int, handle)):
        await eventually(lambda: len(taken) >= 32)
        assert (await bus.jetstream.consumer_info(stream, SCHEDULER)).num_pending == 68
        may_end.set()
        async with asyncio.timeout(60):
            while (await bus.jetstream.stream_info(stream)).state.messages:
                await asyncio.sleep(0.05)
    assert set(taken) == set(range(100))


async def test_a_message_comes_again_after_its_handler_fails_and_an_unreadable_one_does_not(bus):
    taken = []

    async def handle(_, number):
        taken.append(number)
        assert len(taken) > 1

    for message in ("no number", 7):
        await bus.post(bus.subjects.reports("w"), message)
    async with running(bus.consume(bus.subjects.report_stream, SCHEDULER, int, handle)):
        await eventually(lambda: len(taken) == 2)
        first = (await bus.jetstream.stream_info(bus.subjects.report_stream)).state.first_seq
    assert taken == [7, 7]
    assert first > 1
