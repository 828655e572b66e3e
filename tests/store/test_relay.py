"""From a commit to JetStream, and from there to a consumer."""

import asyncio
from contextlib import asynccontextmanager

import msgspec
import pytest
from msgspec.structs import replace

from sandlot_scheduler import main
from sandlot_scheduler.relay import Relay
from sandlot_scheduler.topology import Topology
from sandlot_shared.bus.subjects import SCHEDULER
from sandlot_shared.events import OperationEnded, Recorded
from sandlot_shared.lifecycle import commands
from sandlot_shared.settings import SchedulerSettings
from sandlot_shared.store import history, sandboxes, streams
from tests.store.steps import create, place_command, request
from tests.vm_fixtures import eventually

NEVER_S = 3600
IS_BLOCKED = """
SELECT true FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'
"""


@asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.fixture
async def relay(store, bus):
    """Nothing nudges it."""
    relay = Relay(store, bus, Topology(bus), NEVER_S)
    store.append_by_relay = relay.append
    return relay


async def test_an_outcome_is_numbered_in_its_own_commit_with_all_before_it(store, relay):
    sandbox_id = await create(store)
    assert (await history.newest(store)).position == 0
    await request(store, sandbox_id, "delete")
    version = (await sandboxes.load(store, sandbox_id)).version
    assert (await history.newest(store)).position == version > 2


async def test_an_awaited_request_goes_out_early_and_then_numbered(store, bus, monkeypatch):
    monkeypatch.setattr(main, "_TICK_S", NEVER_S)
    settings = SchedulerSettings(database_url="", nats_url="", encryption_key_file="")
    relay = main.Scheduler(settings, store, bus, bytes(32))._relay
    requests = await bus.client.subscribe(bus.subjects.stored_event("operation.requested"))

    async def next_request():
        return msgspec.json.decode((await requests.next_msg(timeout=60)).data, type=Recorded)

    async with running(relay.run()):
        await create(store)
        assert (await next_request()).position > 0
        await create(store, is_awaited=True)
        copies = sorted([await next_request() for _ in range(2)], key=lambda each: each.position)
    assert copies[0] == replace(copies[1], position=0) != copies[1]


async def test_an_outcome_goes_out_early_and_once(store, bus, relay):
    stored = await bus.client.subscribe(bus.subjects.event())
    ids = [await create(store) for _ in range(2)]
    for each in ids:
        await request(store, each, "delete")
    await bus.hint(bus.subjects.event("end"), "the end")
    early = []
    while not (message := await stored.next_msg(timeout=60)).subject.endswith(".end"):
        early.append(msgspec.json.decode(message.data, type=Recorded))
    events = await history.next_to_publish(store, 0, 100)
    assert early == [each for each in events if isinstance(each.event, OperationEnded)]
    assert {each.stream_id for each in early} == set(ids)


async def test_an_outcome_that_waits_for_a_capacity_row_holds_up_no_numbering(store, relay):
    sandbox_id = await create(store)
    await streams.execute(store, sandbox_id, place_command(sandbox_id))
    async with store.pool.acquire() as other, other.transaction():
        await other.execute("SELECT FROM capacity FOR UPDATE")
        ending = asyncio.create_task(streams.execute(store, sandbox_id, commands.Expire(0, 0)))
        async with asyncio.timeout(20):
            while not await store.pool.fetchval(IS_BLOCKED):
                await asyncio.sleep(0.05)
            assert await history.next_to_publish(store, 0, 100)
    assert (await ending).sandbox.reserved_on is None


async def test_racing_outcomes_reach_the_stream_once_each_and_in_order(store, bus, relay):
    async def nudge(_):
        relay.nudge()

    store.after_append.append(nudge)
    stored = await bus.client.subscribe(bus.subjects.stored_event())
    async with running(relay.run()):
        ids = [await create(store) for _ in range(20)]
        # Twice, so that some appends meet a conflict.
        await asyncio.gather(*(request(store, each, "delete") for each in sorted(ids * 2)))
        total = await store.pool.fetchval("SELECT count(*) FROM events")
        positions = []
        while len(positions) < total:
            message = await stored.next_msg(timeout=60)
            if "Nats-Msg-Id" in message.headers:  # An early copy has none.
                positions.append(msgspec.json.decode(message.data, type=Recorded).position)
    assert positions == list(range(1, total + 1))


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
