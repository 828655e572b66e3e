import asyncio

import pytest

from sandlot_shared.domain.errors import Failed
from sandlot_shared.protocol.transfers import Collect
from sandlot_snapshotter.collect import collect
from sandlot_snapshotter.repository import Repository
from tests.snapshotter.conftest import transfer
from tests.snapshotter.layers import MIB
from tests.support import count


@pytest.mark.soak
async def test_storage_stays_bounded_and_all_is_freed_at_the_end(snapshotter, layers):
    parent, dead = layers.make_base(), []
    for number in range(count(20, 50)):
        # Half of a 2 MiB working set, and one page that keeps this generation's chunk in use.
        memory = [*layers.pages(256, 2 * MIB), layers.noise(8 * MIB + number * 8192, 4096)]
        parent = layers.make(f"l{number}", parent, memory=memory, disk=[])
        await snapshotter.store(parent)
        if number % 5 == 4:
            emptied = (await snapshotter.collect([parent], dead)).emptied
            dead = [each for each in dead if each not in emptied]
            sizes = snapshotter.sizes("tenants")
            assert {key.split("/")[3] for key in sizes} == {parent, *dead}
            assert sum(sizes.values()) < 4.6 * MIB
        dead.append(parent)
    expected = layers.contents(parent)
    layers.evict()
    await snapshotter.fetch(parent)
    assert layers.contents(parent) == expected
    for _ in range(2):
        assert (await snapshotter.collect([], dead)).emptied == dead
    public = await snapshotter.collect([], ["base", "image"], tenant_id=None, family=None)
    assert public.emptied == ["base", "image"]
    assert list(snapshotter.sizes()) == ["database-id"]


async def test_forks_outlive_their_parent(snapshotter, layers):
    layers.make("parent", layers.make_base(), memory=[layers.noise(0, 4 * MIB)], disk=[])
    await snapshotter.store("parent")
    forks = [layers.make(n, "parent", memory=layers.pages(9, 4 * MIB), disk=[]) for n in "ab"]
    expected = [layers.contents(fork) for fork in forks]
    for fork in forks:
        assert (await snapshotter.store(fork)).stored_bytes < MIB / 10
    assert (await snapshotter.collect([*forks, "unfinished"], ["parent"])).emptied == []
    layers.evict()
    for fork in forks:
        await snapshotter.fetch(fork)
    assert [layers.contents(fork) for fork in forks] == expected


async def test_an_unreadable_live_manifest_stops_collection(snapshotter, layers):
    for name in ("live", "dead"):
        await snapshotter.store(layers.make(name, disk=[layers.noise(0, 9)]))
    snapshotter.flip_a_bit("tenants/acme/family/live/manifest")
    before = snapshotter.sizes()
    assert await snapshotter.collect(["live"], ["dead"]) is None
    assert snapshotter.sizes() == before


async def test_another_database_may_neither_store_nor_collect(snapshotter, layers):
    await snapshotter.store(layers.make("one", disk=[layers.noise(0, 9)]))
    before = snapshotter.sizes()
    layers.make("two", disk=[layers.noise(0, 9)])
    failure = await snapshotter.failure("store", "two", database_id="other")
    assert "belongs to another database" in failure.message
    assert await snapshotter.collect([], ["one"], database_id="other") is None
    assert snapshotter.sizes() == before


async def test_collection_ends_a_dead_layers_upload_and_its_remains(
    on_folder, layers, store_folder, monkeypatch
):
    layers.make("one", disk=[layers.noise(0, 9)])
    put, stalled = on_folder.objects.put, asyncio.Event()

    async def stall(key, data):
        await put(key, data)
        (store_folder / f"{key}#1").write_bytes(b"as a crash leaves it")
        stalled.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(on_folder.objects, "put", stall)
    on_folder.jobs.accept(transfer("store", "one"))
    await stalled.wait()
    order = Collect(tenant_id="acme", family="family", live=[], dead=["one"], database_id="db")
    assert (await on_folder.answers(order))[0].emptied == ["one"]
    assert not list(store_folder.glob("tenants/*"))


async def test_an_order_that_comes_late_deletes_nothing(on_folder, layers):
    parent = layers.make_base()
    for number, name in enumerate(("first", "second", "third")):
        parent = layers.make(name, parent, memory=[layers.noise(number * MIB, MIB)], disk=[])
        await on_folder.store(name)
    await on_folder.collect(["third"], ["first", "second"])
    kept = on_folder.sizes("tenants")
    repository = Repository.of_family(on_folder.objects, "acme", "family")
    with pytest.raises(Failed, match="second"):
        await collect(repository, live=["second"], dead=["first"], stored=["second"])
    assert on_folder.sizes("tenants") == kept
