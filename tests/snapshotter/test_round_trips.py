import asyncio
import os

from sandlot_snapshotter import extents, jobs, packer
from tests.snapshotter.conftest import transfer
from tests.snapshotter.layers import MIB, PAGE, PLATFORM


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


async def test_random_generations_come_back_exactly(snapshotter, layers):
    parent, expected = layers.make_base(), {}
    for number in range(10):
        # The disk shrinks into the base's data and grows again, which must not show that data.
        length = {3: 2 * MIB + 5, 4: 20 * MIB}.get(number)
        disk = [length] if length else layers.churn(16 * MIB)
        parent = layers.make(f"l{number}", parent, memory=layers.churn(16 * MIB), disk=disk)
        expected[parent] = layers.contents(parent)
        assert (await snapshotter.store(parent)).public_layers == ("base", "image")
        assert (layers.layer_cache.folder(parent) / "stored").exists()
        if number % 3 == 0:
            layers.evict()
            await snapshotter.fetch(parent)
    layers.evict()
    for layer_id, contents in expected.items():
        await snapshotter.fetch(layer_id)
        assert layers.contents(layer_id) == contents
    description = layers.layer_cache.describe(parent)
    assert (description.platform, description.parent) == (PLATFORM, "base")
    assert (layers.layer_cache.folder(parent) / "stored").exists()


async def test_cost_follows_what_changed(snapshotter, layers):
    layers.make_base(memory_bytes=4096 * MIB, disk_bytes=2**40)
    await snapshotter.store(layers.make("first", "base", memory=[], disk=[]))
    memory = [*layers.pages(4096, 4096 * MIB), (8 * MIB, bytes(4 * MIB))]
    disk = [(0, 2**39), *layers.pages(1024, 2**40)]
    expected = layers.contents(layers.make("second", "first", memory=memory, disk=disk))
    before, read_before = sum(snapshotter.sizes().values()), bytes_read()
    report = await snapshotter.store("second")
    # The changed bytes, and what was written, read back.
    assert bytes_read() - read_before < 48 * MIB
    assert 19 * MIB < report.stored_bytes < 20.2 * MIB
    assert sum(snapshotter.sizes().values()) - before == report.stored_bytes
    assert len(snapshotter.sizes("tenants/acme/family/second")) < 15
    layers.evict()
    await snapshotter.fetch("second")
    assert layers.contents("second") == expected
    assert (layers.layer_cache.folder("second") / "disk").stat().st_blocks * 512 < 8 * MIB


async def test_a_file_in_very_many_pieces_is_stored_in_fewer(on_folder, layers, monkeypatch):
    monkeypatch.setattr(extents, "MAX_RANGES", 16)
    monkeypatch.setattr(packer, "_MAX_EXTENTS", 32)
    parent = layers.make_base()
    for number in range(5):
        parent = layers.make(f"l{number}", parent, memory=layers.pages(300, 16 * MIB), disk=[])
        expected = layers.contents(parent)
        await on_folder.store(parent)
        layers.evict(parent)
        await on_folder.fetch(parent)
        assert layers.contents(parent) == expected
        assert len(layers.layer_cache.describe(parent).changed["memory"]) < 100


async def test_a_repeat_gives_the_same_answer_and_writes_nothing(snapshotter, layers):
    layers.make("one", layers.make_base(), memory=layers.churn(16 * MIB), disk=[])
    order = transfer("store", "one")
    first, _ = await snapshotter.answers(order, order)
    sizes = snapshotter.sizes()
    assert await snapshotter.answers(order) == [first]
    snapshotter.restart()
    layers.evict()
    assert await snapshotter.answers(order) == [first]
    assert snapshotter.sizes() == sizes


async def test_a_hundred_fetches_share_one_download(snapshotter, layers, monkeypatch):
    expected = layers.contents(layers.make("one", layers.make_base(), memory=[], disk=[]))
    await snapshotter.store("one")
    layers.evict()
    keys, get = [], snapshotter.objects.get
    monkeypatch.setattr(snapshotter.objects, "get", lambda *a: keys.append(a[0]) or get(*a))
    orders = [transfer("fetch", "one") for _ in range(100)]
    assert [each.failure for each in await snapshotter.answers(*orders)] == [None] * 100
    chunks = [key for key in keys if not key.endswith(("manifest", "database-id"))]
    assert len(chunks) == len(set(chunks)) > 0
    layers.evict()
    await snapshotter.answers(orders[0])
    assert layers.contents("one") == expected


async def test_public_layers_are_published_once_and_tenants_kept_apart(
    snapshotter, layers, monkeypatch
):
    layers.make_base()
    same = [layers.noise(0, MIB)]
    for tenant in ("acme", "rival"):
        layers.make(tenant, "base", memory=same, disk=[])
    keys, put = [], snapshotter.objects.put
    monkeypatch.setattr(snapshotter.objects, "put", lambda *a: keys.append(a[0]) or put(*a))
    await snapshotter.answers(*(transfer("store", t, tenant_id=t) for t in ("acme", "rival")))
    assert len(keys) == len(set(keys))
    for tenant in ("acme", "rival"):
        assert sum(snapshotter.sizes(f"tenants/{tenant}").values()) > MIB
    await snapshotter.collect([], ["acme", "rival"])
    layers.evict()
    assert (await snapshotter.failure("fetch", "rival")).cause == "snapshot_damaged"
    await snapshotter.fetch("rival", tenant_id="rival")


async def test_the_disk_comes_alone_and_the_memory_later(snapshotter, layers):
    layers.make_base()
    layers.make("one", "base", memory=[layers.noise(0, MIB)], disk=[layers.noise(0, PAGE)])
    expected = layers.contents("one")
    await snapshotter.store("one")
    layers.evict()
    memory_chunks = [snapshotter.largest(p) for p in ("public/base", "tenants/acme/family/one")]
    for key in memory_chunks:
        snapshotter.flip_a_bit(key)
    await snapshotter.fetch("one", memory=False)
    assert layers.contents("one") == {"disk": expected["disk"]}
    for key in memory_chunks:
        snapshotter.flip_a_bit(key)
    await snapshotter.fetch("one")
    assert layers.contents("one") == expected


async def test_a_base_evicted_during_a_fetch_is_fetched_again(on_folder, layers, monkeypatch):
    expected = layers.contents(layers.make("one", layers.make_base(), memory=[], disk=[]))
    await on_folder.store("one")
    layers.evict("one")
    get, reads = on_folder.objects.get, []

    def evict_before_building(key, limit):
        reads.append(key)
        if key.endswith("one/manifest") and reads.count(key) == 2:
            layers.evict()
        return get(key, limit)

    monkeypatch.setattr(on_folder.objects, "get", evict_before_building)
    await on_folder.fetch("one")
    assert layers.contents("one") == expected
    assert sorted(os.listdir(layers.layer_cache.root)) == ["base", "image", "one"]


async def test_a_stalled_job_reports_progress_and_lets_a_small_one_pass(
    on_folder, layers, monkeypatch
):
    monkeypatch.setattr(jobs, "PROGRESS_EVERY_S", 0.01)
    layers.make("large", disk=[layers.noise(0, 24 * MIB)])
    layers.make("small", disk=[layers.noise(0, PAGE)])
    large, small = transfer("store", "large"), transfer("store", "small")
    put = on_folder.objects.put

    async def stall(key, data):
        while "/large/" in key and not (
            on_folder.reports[small.operation_id]
            and any(each.total_bytes == 24 * MIB for each in on_folder.progress)
        ):
            await asyncio.sleep(0.01)
        await put(key, data)

    monkeypatch.setattr(on_folder.objects, "put", stall)
    assert [each.failure for each in await on_folder.answers(large, small)] == [None, None]
