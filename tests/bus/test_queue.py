"""The limits on what may wait, and placement from the front of a long queue."""

import asyncio
import dataclasses
import random
from datetime import UTC, datetime, timedelta
from functools import partial

import asyncpg
import msgspec
import pytest
from msgspec.structs import replace

from sandlot_scheduler.controllers.fleet_view import FleetView
from sandlot_scheduler.controllers.placement import Placer
from sandlot_shared.domain.events import Options, Spec
from sandlot_shared.domain.id_kinds import Kind, sibling_id
from sandlot_shared.domain.placement import (
    Demand,
    LeftDisk,
    Place,
    Reservation,
    Worker,
    after_placing,
    place,
)
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sizes import Size
from sandlot_shared.runtime.ids import new_id
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import capacity, queue, sandboxes
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from sandlot_shared.store.state import workers
from sandlot_shared.store.statements import as_one
from tests.api_fixtures import WAIT, refused, succeeded
from tests.bus.conftest import until
from tests.store.samples import STATUS

BULKY = {f"key-{number}": "\1" * 1024 for number in range(64)}
LARGE, SMALL = Size(memory_mib=4096), Size(memory_mib=128)


async def test_a_full_queue_refuses_its_own_tenant_whatever_would_join_it(region, store):
    async with region(slots=1, tenant_queue_limit=5) as running:
        api = running.api

        async def create(**params):
            return await api.post("/v1/sandboxes", json={"queue_timeout_s": 3600}, **params)

        asleep = succeeded(await create(params=WAIT))["sandbox_id"]
        succeeded(await api.post(f"/v1/sandboxes/{asleep}/suspend", params=WAIT))
        awake = succeeded(await create(params=WAIT))["sandbox_id"]
        first = await create(headers={"Idempotency-Key": "first"})
        racing = await asyncio.gather(*(create() for _ in range(20)))
        assert sorted(each.status_code for each in racing) == [202] * 4 + [429] * 16
        for path, body in (
            (f"/v1/sandboxes/{asleep}/wake", {}),
            (f"/v1/sandboxes/{awake}/fork", {}),
            ("/v1/templates/any/builds", {"image": "base"}),
        ):
            refused(await api.post(path, json=body), 429, "too_many", "the limit is 5")
        assert (await api.post("/sandboxes", json={"templateID": "base"})).status_code == 429
        assert await queue.count_waiting(store) == 5

        again = await create(headers={"Idempotency-Key": "first"})
        assert again.json()["id"] == first.json()["id"]
        succeeded(await api.post(f"/v1/sandboxes/{awake}/pause", params=WAIT))
        store.queue_limit = 5
        await queued(store, tenant_id="another")
        succeeded(await api.delete(f"/v1/sandboxes/{first.json()['sandbox_id']}", params=WAIT))
        assert (await create()).status_code == 202


async def test_a_fork_holds_one_place_for_each_child_before_and_after_it_is_made(region, store):
    async with region(slots=1, tenant_queue_limit=5) as running:
        api = running.api
        parent = succeeded(await api.post("/v1/sandboxes", params=WAIT))["sandbox_id"]

        async def fork(count):
            body = {"count": count, "queue_timeout_s": 3600}
            return (await api.post(f"/v1/sandboxes/{parent}/fork", json=body)).status_code

        async def children_wait():
            return await queue.count_waiting(store) == 3

        assert [await fork(count) for count in (6, 3, 3)] == [429, 202, 429]
        await until(children_wait)
        assert [await fork(count) for count in (3, 2, 1)] == [429, 202, 429]


async def test_one_sandbox_holds_only_so_many_bytes_of_unfinished_operations(region):
    async with region(slots=0) as running:
        created = await running.api.post("/v1/sandboxes", json={"metadata": BULKY})
        path = f"/v1/sandboxes/{created.json()['sandbox_id']}"
        forks = [await running.api.post(f"{path}/fork") for _ in range(6)]
        assert [each.status_code for each in forks[:5]] == [202] * 5
        refused(forks[5], 429, "too_many", "bytes of unfinished operations")
        succeeded(await running.api.delete(path, params=WAIT))


async def queued(store, tenant_id="tn", options=Options(), queue_timeout_s=3600, **given):  # noqa: B008
    sandbox_id = new_id(Kind.SANDBOX, store.region)
    spec = Spec(template="base", queue_timeout_s=queue_timeout_s, **given)
    operation_id = sibling_id(Kind.OPERATION, sandbox_id)
    create = commands.Create(sandbox_id, tenant_id, spec, operation_id, options=options)
    await append(store, SANDBOXES, sandbox_id, create)
    return sandbox_id


async def place_all(store, **status):
    """Gives the sandboxes in the order of placement."""

    async def step(sandbox_id, command):
        return bool((await append(store, SANDBOXES, sandbox_id, command)).events)

    await workers.record_heartbeat(store, "w", replace(STATUS, **status), live=True)
    await Placer(store, step).place_waiting()
    query = "SELECT stream_id FROM events WHERE type = 'sandbox.placed' ORDER BY insertion"
    return [row[0] for row in await store.pool.fetch(query)]


async def test_small_ones_pass_a_long_queue_of_large_ones_in_their_own_order(store):
    for _ in range(2 * queue.DEPTH):
        await queued(store, size=LARGE)
    small = [await queued(store, size=SMALL) for _ in range(2 * queue.DEPTH + 3)]
    assert await place_all(store, memory_mib=4000, slots=100) == small[:31]


async def test_a_rescue_goes_first_and_tenants_take_turns_however_long_the_queue(store):
    own = [await queued(store) for _ in range(2 * queue.DEPTH)]
    rescue, other = await queued(store, options=Options(reason="drain")), await queued(store, "b")
    assert await place_all(store, slots=3) == [rescue, other, own[0]]


async def test_those_deep_in_a_queue_fail_at_their_deadline(store):
    patient = [await queued(store) for _ in range(queue.DEPTH + 1)]
    hasty = [await queued(store, queue_timeout_s=0) for _ in range(queue.DEPTH + 1)]
    await place_all(store, slots=0)
    causes = [(await sandboxes.load(store, each)).failure.cause for each in hasty]
    assert set(causes) == {"no_capacity"}
    assert await queue.count_waiting(store) == len(patient)


async def test_every_shape_has_its_turn_when_there_are_more_than_one_look_reads(store):
    for number in range(2 * queue.MOST_SHAPES):
        await queued(store, size=Size(memory_mib=4000 + number))
    small = await queued(store, size=SMALL)
    assert await until(lambda: place_all(store, memory_mib=1000)) == [small]


async def test_two_schedulers_share_the_queue_and_place_nothing_twice(store):
    await workers.record_heartbeat(store, "w", replace(STATUS, slots=99, memory_mib=2**20), True)
    ids = await asyncio.gather(*(queued(store) for _ in range(4 * queue.DEPTH)))
    steps, both_have_work = {"a": [], "b": []}, asyncio.Event()

    async def step(name, sandbox_id, command):
        steps[name].append(sandbox_id)
        if all(steps.values()):
            both_have_work.set()
        await both_have_work.wait()
        return bool((await append(store, SANDBOXES, sandbox_id, command)).events)

    await asyncio.gather(*(Placer(store, partial(step, name)).place_waiting() for name in steps))
    assert set(steps["a"]).isdisjoint(steps["b"][: queue.DEPTH])
    assert {*steps["a"], *steps["b"]} == set(ids)
    assert await queue.count_waiting(store) == 0


async def test_a_view_of_many_workers_chooses_as_a_look_at_all_of_them_does(store):
    chance, now = random.Random(1), datetime.now(UTC)
    fleet = {
        f"w{n}": Worker(f"w{n}", STATUS, chance.random() < 0.9, chance.randrange(10), n * 97 % 8000)
        for n in range(50)
    }
    view, outcomes = FleetView(store, list(fleet.values())), set()
    for number in range(300):
        disk = LeftDisk(chance.choice(list(fleet)), True) if number % 7 == 0 else None
        size = chance.choice([LARGE, SMALL])
        demand = Demand(f"sb{number}", "op", "tn", size, now, now, left_disk=disk)
        choice = place(demand, list(fleet.values()))
        assert choice == await view.reserve(demand)
        outcomes.add(type(choice))
        if isinstance(choice, Worker):
            fleet[choice.id] = after_placing(choice, demand)
    assert len(outcomes) == 2


async def test_the_demand_of_a_large_sandbox_is_small(store):
    sandbox_id = await queued(store, metadata=BULKY)
    assert len(msgspec.json.encode((await queue.view(store)).waiting)) < 1024
    assert await place_all(store) == [sandbox_id]
    assert (await sandboxes.load(store, sandbox_id)).spec.metadata == BULKY


async def test_a_target_that_is_no_sandbox_waits_and_reserves_like_any_other(store):
    now, placed = datetime.now(UTC), []
    build = Demand("tp1", "op1", "tn", SMALL, now, now + timedelta(hours=1))

    async def write(*statements):
        text, values = as_one(statements)
        await store.pool.execute(text, *values)

    async def step(target_id, command):
        held = Reservation("tn", command.worker_id, SMALL)
        await write(*queue.rows(build, None), *capacity.rows(None, held))
        placed.append((target_id, command))
        return True

    await write(*queue.rows(None, build))
    await workers.record_heartbeat(store, "w", replace(STATUS, slots=1), live=True)
    await queued(store)
    await Placer(store, step).place_waiting()
    assert placed == [("tp1", Place("op1", "w"))]
    assert await queue.count_waiting(store) == 1
    with pytest.raises(asyncpg.CheckViolationError, match="worker w is full"):
        await write(*capacity.rows(None, Reservation("tn", "w", SMALL)))


async def test_a_look_reads_no_more_of_a_queue_that_is_ten_times_as_long(store):
    multiply = """
        INSERT INTO queue
        SELECT target_id || n, tenant_id, md5((n % $2)::text), requested_at + n * interval '1 ms',
            deadline, demand
        FROM queue, generate_series(1, $1) AS n WHERE target_id = $3
    """
    rows_read = """
        SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
        WHERE relname = 'queue'
    """

    async def cost(count):
        for tenant_id, shapes in ("uniform", 1), ("varied", count):
            await store.pool.execute(multiply, count, shapes, await queued(store, tenant_id))
        async with store.pool.acquire() as connection, connection.transaction():
            before = await connection.fetchval(rows_read)
            view = await queue.view(dataclasses.replace(store, pool=connection))
            return await connection.fetchval(rows_read) - before, len(view.waiting)

    await queue.view(store)  # Its plans are made while the table is empty.
    for rows, sandboxes_seen in [await cost(300), await cost(3000)]:
        assert queue.DEPTH < sandboxes_seen <= queue.DEPTH + 2 * (queue.MOST_SHAPES + 1)
        assert rows < 150
