"""The connection that is kept between statements."""

import asyncio
from contextlib import AsyncExitStack

import asyncpg
import pytest

from tests.vm_fixtures import eventually

BACKEND = "SELECT pg_backend_pid()"


async def test_one_that_the_server_has_closed_is_replaced(store, database_url):
    other = await asyncpg.connect(database_url)
    # More often than the pool has connections, so that a lost one would show.
    for _ in range(30):
        kept = await store.pool.fetchval(BACKEND)
        assert await store.pool.fetchval(BACKEND) == kept
        await other.execute("SELECT pg_terminate_backend($1)", kept)
        await eventually(lambda: store.pool._kept._con is None or store.pool._kept.is_closed())
        assert await store.pool.fetchval(BACKEND) != kept
    await other.close()


async def test_it_stays_the_same_when_a_statement_beside_it_ends_first(store):
    slow = "SELECT pg_backend_pid() FROM pg_sleep(0.5)"
    kept, beside = await asyncio.gather(store.pool.fetchval(slow), store.pool.fetchval(BACKEND))
    assert await store.pool.fetchval(BACKEND) == kept != beside


async def test_it_goes_to_a_waiter_when_all_others_are_taken(store):
    async with AsyncExitStack() as taken:
        for _ in range(store.pool._pool.get_max_size() - 1):
            await taken.enter_async_context(store.pool.acquire())
        both = asyncio.gather(store.pool.fetchval("SELECT 1"), store.pool.fetchval("SELECT 2"))
        assert await asyncio.wait_for(both, 60) == [1, 2]


async def test_statements_that_fail_or_are_canceled_give_theirs_back(store):
    for _ in range(30):
        with pytest.raises(asyncpg.DivisionByZeroError):
            await store.pool.fetchval("SELECT 1 / 0")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(store.pool.execute("SELECT pg_sleep(60)"), 0.01)
    answers = await asyncio.gather(*(store.pool.fetchval(f"SELECT {n}") for n in range(50)))
    assert answers == list(range(50))
