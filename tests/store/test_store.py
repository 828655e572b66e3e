import asyncio

import asyncpg
import pytest

from sandlot_shared.runtime.settings import SettingsError
from sandlot_shared.store import open_store
from sandlot_shared.store.log import outbox
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import queue, sandboxes, writes
from sandlot_shared.store.projections.capacity import Overbooked
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from sandlot_shared.store.state import workers
from tests.store.samples import STATUS, projection_rows
from tests.store.steps import create, place_command, request


async def test_racing_writers_all_land_on_one_stream(store):
    sandbox_id = await create(store)
    await asyncio.gather(*(request(store, sandbox_id, "pause") for _ in range(20)))
    assert len((await sandboxes.load(store, sandbox_id)).operations) == 21
    recorded = await outbox.pending(store, 100)
    assert [each.version for each in recorded] == list(range(1, 23))


async def test_a_stale_placement_is_decided_again_even_if_it_would_overbook(store):
    *others, last = [await create(store) for _ in range(STATUS.slots)]
    stale = await sandboxes.load(store, last)
    for each in (*others, last):
        await append(store, SANDBOXES, each, place_command(each))
    change = await append(store, SANDBOXES, last, place_command(last), loaded=stale)
    assert change.events == []


async def test_racing_placements_never_overfill_a_worker(store):
    ids = [await create(store) for _ in range(3 * STATUS.slots)]
    places = (append(store, SANDBOXES, each, place_command(each)) for each in ids)
    results = await asyncio.gather(*places, return_exceptions=True)
    assert sum(isinstance(each, Overbooked) for each in results) == 2 * STATUS.slots
    assert await queue.count_waiting(store) == 2 * STATUS.slots
    assert (await workers.list_workers(store))[0].slots_used == STATUS.slots


async def test_an_event_that_commits_late_is_not_skipped(store):
    async with store.pool.acquire() as slow, slow.transaction():
        await slow.execute(
            """
            INSERT INTO events (stream_id, version, tenant_id, type, schema_version, at, data)
            VALUES ('slow', 1, 'tn', 'sandbox.paused', 1, now(), $1)
            """,
            {"type": "sandbox.paused"},
        )
        quick = await create(store)
        first = await outbox.pending(store, 100)
    await outbox.mark_published(store, first[-1].position)
    second = await outbox.pending(store, 100)
    numbered = [(each.position, each.stream_id) for each in first + second]
    assert numbered == [(1, quick), (2, quick), (3, "slow")]


async def test_a_restarted_relay_goes_on_from_what_was_published(store):
    await create(store)
    await outbox.pending(store, 100)
    assert await outbox.mark_published(store, 1) == 0
    assert [each.position for each in await outbox.pending(store, 100)] == [2]


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM events",
        "TRUNCATE events",
        "UPDATE events SET data = '{}'",
        "UPDATE events SET position = position + 10",
    ],
)
async def test_events_cannot_be_changed(store, statement):
    await create(store)
    await outbox.pending(store, 100)
    with pytest.raises(asyncpg.RaiseError, match="insert-only"):
        await store.pool.execute(statement)


async def test_a_rebuild_beside_writers_loses_none_of_their_rows(store):
    async def write():
        for _ in range(3):
            sandbox_id = await create(store)
            await append(store, SANDBOXES, sandbox_id, place_command(sandbox_id))
            await request(store, sandbox_id, "delete")

    await asyncio.gather(write(), writes.rebuild(store), write(), writes.rebuild(store))
    live = await projection_rows(store.pool)
    assert await writes.rebuild(store) == 6
    assert await projection_rows(store.pool) == live


async def test_services_that_start_together_migrate_once(database_url):
    stores = await asyncio.gather(*(open_store(database_url, "local") for _ in range(4)))
    assert len({each.database_id for each in stores}) == 1
    await asyncio.gather(*(each.close() for each in stores))


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("INSERT INTO migrations VALUES ('9999_later.sql', '')", "newer Sandlot"),
        ("UPDATE migrations SET sha256 = 'other'", "differs"),
        ("UPDATE cell SET region = 'far'", "belongs to the region far"),
    ],
)
async def test_a_database_that_is_not_ours_is_refused(store, database_url, statement, complaint):
    await store.pool.execute(statement)
    with pytest.raises(SettingsError, match=complaint):
        await open_store(database_url, "local")
