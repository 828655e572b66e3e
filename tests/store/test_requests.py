"""What the scheduler reads ahead of a request's event may be out of date when that comes."""

import asyncio
from functools import partial

import msgspec
import pytest
from msgspec.structs import replace

from sandlot_scheduler import requests as module
from sandlot_scheduler.dispatch import Dispatcher
from sandlot_scheduler.foresight import Foresight
from sandlot_scheduler.placing import Placer
from sandlot_shared.events import OperationRequested
from sandlot_shared.messages import Appended, Expected, Phase
from sandlot_shared.settings import SchedulerSettings
from sandlot_shared.sizes import Size
from sandlot_shared.store import history, sandboxes, streams, workers
from tests.store.samples import STATUS
from tests.store.steps import create, place_command, request, start

NEVER_S = 3600


class Scheduler:
    """Nothing places but `take_up`, and what is read ahead does not expire."""

    def __init__(self, store, bus):
        self.store, self.full_looks, self.goals = store, 0, []
        settings = SchedulerSettings(database_url="", nats_url="", encryption_key_file="")
        dispatcher = Dispatcher(settings, store, bus, bytes(32))
        dispatcher.on_room, dispatcher.send_order = self._look, self._order
        self.requests = module.Requests(store, dispatcher, Placer(store, dispatcher))

    async def read_ahead(self, sandbox_id):
        requested = await self.last_request(sandbox_id)
        before = asyncio.all_tasks()
        self.requests.expect(requested)
        await asyncio.wait(asyncio.all_tasks() - before)

    async def last_request(self, sandbox_id):
        events = await history.next_to_publish(self.store, 0, 100)
        own = [each for each in events if each.stream_id == sandbox_id]
        return [each for each in own if isinstance(each.event, OperationRequested)][-1]

    async def take_up_last(self, sandbox_id):
        await self.requests.take_up("", await self.last_request(sandbox_id))
        return await sandboxes.load(self.store, sandbox_id)

    def _look(self):
        self.full_looks += 1

    async def _order(self, sandbox):
        self.goals.append(sandbox.goal)


@pytest.fixture
async def scheduler(store, bus, monkeypatch):
    monkeypatch.setattr(module, "Foresight", partial(Foresight, lasts_s=NEVER_S))
    return Scheduler(store, bus)


@pytest.fixture
async def announced(store, bus):
    """Gives the next word of a commit, as the scheduler gets it."""
    announcements = await bus.client.subscribe(bus.subjects.appended)
    store.after_append.append(bus.announce_append)

    async def hear():
        return msgspec.json.decode((await announcements.next_msg(timeout=60)).data, type=Appended)

    return hear


async def test_a_request_is_announced_as_it_is_stored(store, scheduler, announced):
    sandbox_id = await start(store)
    created = replace(await scheduler.last_request(sandbox_id), position=0)
    heard = [await announced() for _ in range(3)]
    assert heard == [Appended(created), Appended(has_placement=True), Appended()]
    # The wake of a running sandbox ends at once.
    for kind, is_hurried in ("wake", False), ("pause", True):
        await request(store, sandbox_id, kind, is_awaited=True)
        stored = replace(await scheduler.last_request(sandbox_id), position=0)
        assert await announced() == Appended(stored, is_hurried)


async def test_a_request_too_large_for_a_hint_is_still_announced(store, bus, scheduler, announced):
    requested = await scheduler.last_request(await create(store))
    await announced()
    await bus.announce_append(Appended(replace(requested, traceparent="x" * 2**20), True))
    assert await announced() == Appended()


async def test_an_event_adds_no_order_to_that_of_its_early_copy(store, scheduler):
    sandbox_id = await start(store)
    await request(store, sandbox_id, "pause")
    numbered = await scheduler.last_request(sandbox_id)
    for copy in replace(numbered, position=0), numbered:
        await scheduler.requests.take_up("", copy)
        assert scheduler.goals == [Phase.PAUSED]


async def test_a_copy_of_what_the_record_lacks_orders_nothing(store, scheduler):
    created = await scheduler.last_request(await start(store))
    made_up = replace(created.event, kind="pause", operation_id="never stored")
    await scheduler.requests.take_up("", replace(created, position=0, version=99, event=made_up))
    assert scheduler.goals == []


async def test_a_lone_create_is_placed_only_once_its_event_has_come(store, scheduler):
    sandbox_id = await create(store)
    await scheduler.read_ahead(sandbox_id)
    assert (await sandboxes.load(store, sandbox_id)).worker_id is None
    assert (await scheduler.take_up_last(sandbox_id)).worker_id == "w1"
    assert (scheduler.full_looks, scheduler.goals) == (0, [Phase.RUNNING])


@pytest.mark.parametrize(
    ("given", "slots", "others", "is_told"),
    [
        ({}, 1, 0, True),
        ({"size": Size(memory_mib=256)}, 1, 0, False),
        ({"template_version": "sn"}, 1, 0, False),
        ({}, 0, 0, False),
        ({}, 2, 1, False),
    ],
)
async def test_a_worker_hears_ahead_only_of_a_lone_create_that_its_pool_can_serve(
    store, bus, scheduler, given, slots, others, is_told
):
    await workers.note_heartbeat(store, "w1", replace(STATUS, slots=slots), live=True)
    hints = await bus.client.subscribe(subject := bus.subjects.expected("w1"))
    for _ in range(others + 1):
        sandbox_id = await create(store, **given)
    await scheduler.read_ahead(sandbox_id)
    await bus.hint(subject, Expected("the end"))
    first = msgspec.json.decode((await hints.next_msg(timeout=60)).data, type=Expected)
    assert first == Expected(sandbox_id if is_told else "the end")


async def test_a_create_does_not_pass_one_that_waited_before_it(store, scheduler):
    await create(store)
    sandbox_id = await create(store)
    await scheduler.read_ahead(sandbox_id)
    assert (await scheduler.take_up_last(sandbox_id)).worker_id is None
    assert scheduler.full_looks == 1


async def test_a_slot_that_was_taken_meanwhile_is_not_given_twice(store, scheduler):
    await workers.note_heartbeat(store, "w1", replace(STATUS, slots=1), live=True)
    sandbox_id = await create(store)
    await scheduler.read_ahead(sandbox_id)
    other = await create(store)
    await streams.execute(store, other, place_command(other))
    assert (await scheduler.take_up_last(sandbox_id)).worker_id is None
    assert scheduler.full_looks == 1


async def test_a_create_that_was_deleted_meanwhile_is_not_placed(store, scheduler):
    sandbox_id = await create(store)
    requested = await scheduler.last_request(sandbox_id)
    await scheduler.read_ahead(sandbox_id)
    await request(store, sandbox_id, "delete")
    await scheduler.requests.take_up("", requested)
    assert (await sandboxes.load(store, sandbox_id)).worker_id is None
    assert scheduler.goals == []


async def test_a_sandbox_that_is_older_than_the_event_is_read_again(store, scheduler):
    sandbox_id = await create(store)
    await streams.execute(store, sandbox_id, place_command(sandbox_id))
    await request(store, sandbox_id, "pause")
    await scheduler.read_ahead(sandbox_id)
    await request(store, sandbox_id, "delete")
    await scheduler.take_up_last(sandbox_id)
    assert scheduler.goals == [Phase.GONE]


@pytest.mark.parametrize(
    ("lasts_s", "asked", "expected"),
    [(NEVER_S, "aa", ["A", None]), (NEVER_S, "ba", [None, "A"]), (0, "a", [None])],
)
async def test_a_reading_serves_once_its_own_sandbox_and_briefly(lasts_s, asked, expected):
    async def read(sandbox_id):
        return sandbox_id.upper()

    foresight = Foresight(read, lasts_s)
    foresight.begin("a")
    foresight.begin("b")
    assert [await foresight.take(each) for each in asked] == expected


async def test_a_reading_that_fails_is_left_to_the_caller(store):
    foresight = Foresight(partial(sandboxes.load, store), NEVER_S)
    foresight.begin("unknown")
    assert await foresight.take("unknown") is None
