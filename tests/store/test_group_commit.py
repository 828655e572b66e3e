"""Appends that commit together, and the limits that they share."""

import asyncio
import dataclasses

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.errors import NoRoomYet, RequestError
from sandlot_shared.domain.placement import Place, Quota, Reservation
from sandlot_shared.domain.sizes import Size
from sandlot_shared.store.config import quotas
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import capacity, queue, sandboxes, writes
from sandlot_shared.store.projections.capacity import Overbooked
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from sandlot_shared.store.state import workers
from tests.bus.conftest import until
from tests.store.samples import STATUS, projection_rows
from tests.store.steps import create, place_command, request

LOCK_WAITS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND wait_event_type = 'Lock'
"""


async def outcomes(calls):
    return await asyncio.gather(*calls, return_exceptions=True)


def processes(store, count, **changes):
    """Handles that group their appends separately, as several services do."""
    return [dataclasses.replace(store, **changes) for _ in range(count)]


async def test_concurrent_appends_share_a_transaction_and_write_what_a_rebuild_does(store):
    ids = await asyncio.gather(*(create(store) for _ in range(8)))
    await asyncio.gather(*(append(store, SANDBOXES, each, place_command(each)) for each in ids))
    assert await store.pool.fetchval("SELECT count(DISTINCT xmin::text) FROM events") == 2
    live = await projection_rows(store.pool)
    await writes.rebuild(store)
    assert await projection_rows(store.pool) == live


async def test_a_refusal_reaches_only_its_own_append(store):
    await create(store, name="taken")
    names = ["a", "taken", "b", "twice", "c", "twice", "d"]
    found = dict(enumerate(await outcomes(create(store, name=name) for name in names)))
    refused = {names[at]: each.code for at, each in found.items() if isinstance(each, RequestError)}
    assert refused == {"taken": "name_taken", "twice": "name_taken"}
    made = {at: each for at, each in found.items() if isinstance(each, str)}
    assert len(made) == 5
    for at, sandbox_id in made.items():
        assert (await sandboxes.load(store, sandbox_id)).spec.name == names[at]


async def test_a_key_that_the_database_cannot_read_fails_only_its_own_lookup(store):
    sandbox_id = await create(store)
    bad, good, absent = await outcomes(SANDBOXES.load(store, e) for e in ("\0", sandbox_id, "sb"))
    assert (isinstance(bad, Exception), good.id, absent) == (True, sandbox_id, None)


async def test_a_caller_that_is_canceled_in_flight_takes_no_other_with_it(store):
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute("LOCK TABLE events")
        first, second = (asyncio.create_task(create(store)) for _ in range(2))
        await until(lambda: store.pool.fetchval(LOCK_WAITS))
        unsent, later = (asyncio.create_task(create(store, name=e)) for e in ("unsent", "later"))
        await asyncio.sleep(0)
        first.cancel()
        unsent.cancel()
    for sandbox_id in await asyncio.gather(second, later):
        assert await sandboxes.load(store, sandbox_id)
    assert not await sandboxes.search(store, "tn", limit=1, name="unsent")


async def test_a_statement_whose_callers_have_all_given_up_is_canceled(store):
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute("LOCK TABLE events")
        callers = [asyncio.create_task(create(store)) for _ in range(2)]
        await until(lambda: store.pool.fetchval(LOCK_WAITS))
        for each in callers:
            each.cancel()
        await until(lambda: store.pool.fetchval(f"SELECT ({LOCK_WAITS}) = 0"))
    later = await create(store)
    assert [each.id for each in await sandboxes.search(store, "tn", limit=5)] == [later]


async def test_an_append_that_waits_for_a_lock_leaves_its_group(store):
    stuck, free = await create(store), await create(store)
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute("SELECT FROM sandboxes WHERE id = $1 FOR UPDATE", stuck)
        waiting = asyncio.create_task(request(store, stuck, "pause"))
        await request(store, free, "pause")
        assert not waiting.done()
    await waiting
    assert len((await sandboxes.load(store, stuck)).operations) == 2


async def test_racing_processes_fill_a_queue_exactly(store):
    async def fill(process):
        while NoRoomYet not in map(type, await outcomes(create(process) for _ in range(5))):
            pass

    await asyncio.gather(*map(fill, processes(store, 6, queue_limit=83)))
    assert await queue.count_waiting(store) == 83


async def test_racing_processes_fill_a_quota_exactly(store):
    await store.pool.execute("INSERT INTO tenants (id, name) VALUES ('tn', 'tn')")
    await quotas.put(store, "tn", Quota(sandboxes=43))
    ids = await asyncio.gather(*(create(store) for _ in range(90)))

    async def fill(process, worker_id):
        roomy = replace(STATUS, slots=100, memory_mib=2**20)
        await workers.record_heartbeat(store, worker_id, roomy, live=True)
        with pytest.raises(Overbooked, match="tenant tn is full"):
            while True:
                place = Place(place_command(each := ids.pop()).operation_id, worker_id)
                await append(process, SANDBOXES, each, place)

    await asyncio.gather(*(fill(each, f"w{n}") for n, each in enumerate(processes(store, 6))))
    assert (await quotas.account(store, "tn")).slots_used == 43


@pytest.mark.parametrize("quota", [Quota(), Quota(sandboxes=100)])
async def test_far_from_its_limits_a_tenants_create_waits_for_no_other(store, quota):
    await store.pool.execute("INSERT INTO tenants (id, name) VALUES ('tn', 'tn')")
    await quotas.put(store, "tn", quota)
    await workers.record_heartbeat(store, "w2", STATUS, live=True)

    async def join_and_place(connection, worker_id):
        await connection.execute("SET LOCAL lock_timeout = '1ms'")
        text, values = queue.limit_guard("tn", 1, 1000)
        await connection.execute(f"SELECT {text}", *values)
        ((text, values),) = capacity.rows(None, Reservation("tn", worker_id, Size()))
        await connection.execute(text, *values)

    async with (
        store.pool.acquire() as one,
        store.pool.acquire() as two,
        store.pool.acquire() as three,
    ):
        # Two connections in 64 have the same stripe.
        other = two if (one.get_server_pid() - two.get_server_pid()) % 64 else three
        async with one.transaction(), other.transaction():
            await join_and_place(one, "w1")
            await join_and_place(other, "w2")
    assert (await quotas.account(store, "tn")).slots_used == 2
