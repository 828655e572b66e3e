"""When the pool asks for clones. test_launch.py fills one with real VMs."""

import asyncio

import pytest

from sandlot_worker.microvm.pool.pool import Pool
from tests.vm_fixtures import eventually


class Clone:
    def __init__(self, kind):
        self.kind = kind
        self.ended = asyncio.get_running_loop().create_future()

    async def destroy(self):
        self.ended.set_result(None)


class Cloning:
    """Each start waits until the test finishes or fails it."""

    def __init__(self):
        self.under_way = []

    async def __call__(self, kind):
        start = kind, asyncio.get_running_loop().create_future()
        self.under_way.append(start)
        try:
            return await start[1]
        except asyncio.CancelledError:
            raise OSError("the clean-up failed") from None
        finally:
            self.under_way.remove(start)

    async def expect(self, *kinds):
        await eventually(lambda: self.waiting() == sorted(kinds))

    def waiting(self):
        return sorted(kind for kind, outcome in self.under_way if not outcome.done())

    def finish(self, failing=None):
        for kind, outcome in self.under_way:
            if kind == failing:
                outcome.set_exception(OSError("no room"))
            else:
                outcome.set_result(Clone(kind))


@pytest.fixture
def cloning():
    return Cloning()


@pytest.fixture
async def pool(cloning):
    pool = Pool(cloning, cpus=4)
    yield pool
    await pool.close()


async def test_it_fills_on_all_cpus_and_refills_on_half(pool, cloning):
    pool.set_targets({"a": 5})
    await cloning.expect(*"aaaa")
    cloning.finish()
    await cloning.expect("a")
    cloning.finish()
    await eventually(lambda: len(pool) == 5)
    assert not cloning.under_way

    assert pool.take("a")
    await cloning.expect("a")
    # These join the refill that is under way.
    assert pool.take("a") and pool.take("a")
    await cloning.expect(*"aa")


async def test_a_kind_that_fails_gives_way_and_is_tried_again(pool, cloning):
    pool.set_targets({"bad": 2, "good": 6})
    await cloning.expect("bad", "bad", "good", "good")
    cloning.finish(failing="bad")
    await cloning.expect(*["good"] * 4)
    cloning.finish()
    await cloning.expect("bad", "bad")
    cloning.finish()
    await eventually(lambda: len(pool) == 8)


async def test_closing_ends_the_starts_and_begins_no_more(pool, cloning):
    pool.set_targets({"a": 4, "b": 4})
    await cloning.expect(*"aabb")
    (_, outcome), clone = cloning.under_way[0], Clone("a")
    outcome.set_result(clone)
    await pool.close()
    assert (len(pool), cloning.under_way) == (0, [])
    assert clone.ended.done()
