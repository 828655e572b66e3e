"""The record of the layers that a release stored in clear."""

import asyncio

import pytest

from sandlot_shared.protocol.transfers import Encrypted
from sandlot_shared.store.state import clear_layers
from tests.stored.reading import BUILDERS, recorded

KNOWN = "SELECT layer_id FROM layer_uses UNION SELECT layer_id FROM released_layers"


@pytest.mark.parametrize("stored", [BUILDERS])
async def test_the_layers_of_old_builds_and_copies_are_listed(store):
    known = {row[0] for row in await store.pool.fetch(KNOWN)}
    assert known and set(await clear_layers.among(store, list(known))) == known


async def test_old_layers_are_listed_and_each_family_goes_to_one_worker(store, stored):
    known = {row[0] for row in await store.pool.fetch(KNOWN)}
    listed = set(await clear_layers.among(store, list(known)))
    assert known
    if recorded(stored, "versions")["manifest"] > 1:
        assert not listed
        return
    assert listed == known

    rounds = await asyncio.gather(*(clear_layers.assign(store, ["a", "b"]) for _ in range(3)))
    first, second = sorted(family for each in rounds for family in each)
    assert (first.worker_id, second.worker_id) == ("a", "b")
    assert first.family != second.family

    # The worker `a` is gone, and `b` fails.
    await clear_layers.record(
        store, Encrypted(family=second.family, encrypted=second.clear, cleaned=[], error="full")
    )
    assert not await clear_layers.among(store, second.layers)
    done = set()
    while due := await clear_layers.assign(store, ["b"]):
        (family,) = due
        done.add(family.family)
        report = Encrypted(family=family.family, encrypted=family.clear, cleaned=family.layers)
        await clear_layers.record(store, report)
    assert first.family in done and second.family not in done
    failing, *waiting = await clear_layers.remainder(store)
    assert failing == ("acme", second.family, len(second.layers), "full")
    storing = await store.pool.fetch("SELECT family FROM layer_uses WHERE NOT stored")
    assert {each.family for each in waiting} <= {row[0] for row in storing}
