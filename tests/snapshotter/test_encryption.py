"""Tenants' layers are unreadable and tamper-proof, and those of the first release become so."""

import asyncio
import itertools
import shutil
from datetime import UTC, datetime, timedelta

import obstore
import pytest
from blake3 import blake3
from msgspec.structs import replace

from sandlot_shared.domain.events import ForeignLayer, Layer
from sandlot_shared.protocol.transfers import CHUNK_SECRET, Encrypt
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_snapshotter import manifest
from sandlot_snapshotter.manifest import zstd
from tests.bus.conftest import CAPTURE
from tests.snapshotter.conftest import Snapshotter, sealed_keys, transfer
from tests.snapshotter.layers import MIB, PAGE
from tests.stored.reading import FIXTURES, layer_facts, losses, recorded

FAMILY = "tenants/acme/family"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
RELEASED = FIXTURES[0]
OLD = ("parent", "child")


def read(snapshotter, key):
    return bytes(obstore.get(snapshotter.raw, key).bytes())


def in_clear(snapshotter):
    """The tenants' chunks that are zstd frames, and their manifests of the first format."""
    found = {key: read(snapshotter, key) for key in snapshotter.sizes("tenants")}
    return {
        key
        for key, data in found.items()
        if data.startswith(ZSTD_MAGIC) or (data.startswith(b"SANDLOTM") and data[40] == 1)
    }


def with_checksum(data):
    return data[:8] + blake3(data[40:]).digest() + data[40:]


async def test_the_store_shows_no_content_and_confirms_no_guess(on_folder, layers):
    page = b"TOKEN=do-not-tell;".ljust(PAGE, b"x")
    for name in ("one", "two"):
        await on_folder.store(layers.make(name, memory=[(0, page)], disk=[]))
    stored = {key: read(on_folder, key) for key in on_folder.sizes("tenants")}
    chunks = [key for key in stored if not key.endswith("manifest")]
    assert len({key.rpartition("/")[2] for key in chunks}) == len(chunks) == 4
    assert len({stored[key] for key in chunks}) == 4
    guess, _ = manifest.encode_chunk(FAMILY, "one", bytearray(page), None)
    assert not any(guess.digest in key for key in stored)
    assert not in_clear(on_folder)
    # A manifest's one frame in clear lists the names of its chunks, and no more.
    data = stored[f"{FAMILY}/one/manifest"]
    assert data.count(ZSTD_MAGIC) == 1
    index = zstd.ZstdDecompressor().decompress(data[data.index(ZSTD_MAGIC) :])
    assert b".enc" in index and b"memory" not in index


async def test_objects_cannot_be_altered_or_moved(on_folder, layers):
    for name in ("one", "two"):
        await on_folder.store(layers.make(name, disk=[layers.noise(0, 4 * MIB)]))
    layers.evict()
    own, other = (sorted(on_folder.sizes(f"{FAMILY}/{name}")) for name in ("one", "two"))
    original = read(on_folder, own[-1])
    forgeries = [
        (own[0], read(on_folder, own[1])),
        (own[0], read(on_folder, other[0])),
        (own[-1], read(on_folder, other[-1])),
        *((own[-1], with_checksum(original[:length])) for length in (40, 44, 50, 200, -1)),
        *(
            (
                own[-1],
                with_checksum(original[:at] + bytes([~original[at] % 256]) + original[at + 1 :]),
            )
            for at in (44, 47, 60, len(original) - 20)
        ),
    ]
    for key, forged in forgeries:
        genuine = read(on_folder, key)
        obstore.put(on_folder.raw, key, forged)
        assert (await on_folder.failure("fetch", "one")).cause == "snapshot_damaged"
        obstore.put(on_folder.raw, key, genuine)
    for key in own:
        obstore.put(on_folder.raw, key.replace("/family/", "/moved/"), read(on_folder, key))
    assert (await on_folder.failure("fetch", "one", family="moved")).cause == "snapshot_damaged"
    await on_folder.fetch("one")


async def test_a_forged_public_layer_cannot_draw_on_another_tenants_cached_one(on_folder, layers):
    layers.make("image", public=True, disk=[layers.noise(0, MIB)])
    await on_folder.store(layers.make("own", "image", disk=[layers.noise(0, PAGE)]))
    layers.evict()
    foreign = layers.make(new_id(Kind.LAYER, "local"), disk=[layers.noise(0, MIB)])
    disk = manifest.StoredFile(length=MIB, base_length=MIB)
    forged = manifest.Manifest(
        id="image", size=None, platform=None, public_layers=(foreign,), files={"disk": disk}
    )
    data = manifest.encode_manifest(forged, "public", None)
    obstore.put(on_folder.raw, "public/image/manifest", data)
    assert (await on_folder.failure("fetch", "own", memory=False)).cause == "snapshot_damaged"
    assert not layers.contents("own")


async def test_a_layer_opens_with_its_own_key_and_no_other(on_folder, layers):
    await on_folder.store(layers.make("parent", disk=[layers.noise(0, MIB)]))
    expected = layers.contents(layers.make("child", "parent", disk=[layers.noise(0, PAGE)]))
    assert (await on_folder.store("child")).stored_bytes < 2 * PAGE
    layers.evict()
    for wrong in (sealed_keys(["parent"]), sealed_keys(["child"], data_key=keys.new_key())):
        failure = await on_folder.failure("fetch", "child", sealed_keys=wrong)
        assert failure.cause == "snapshot_damaged"
    await on_folder.fetch("child", sealed_keys=sealed_keys(["child"]))
    assert layers.contents("child") == expected


async def test_nothing_is_stored_without_its_key(on_folder, layers):
    layers.make("one", disk=[layers.noise(0, PAGE)])
    assert await on_folder.answers(transfer("store", "one", sealed_keys=b"")) == [None]
    for sealed, why in (
        (sealed_keys(["another"]), "no key for layer one"),
        (keys.seal_keys(keys.new_key(), keys.layers_context("acme"), {}), "WORKER_KEY_FILE"),
    ):
        assert why in (await on_folder.failure("store", "one", sealed_keys=sealed)).message
    assert not on_folder.sizes("tenants")


def put_released_objects(snapshotter):
    for key in snapshotter.sizes("tenants"):
        obstore.delete(snapshotter.raw, key)
    for path in (root := RELEASED / "snapshots").glob("*/**/*"):
        if path.is_file():
            obstore.put(snapshotter.raw, str(path.relative_to(root)), path.read_bytes())


@pytest.fixture
def old(on_folder):
    put_released_objects(on_folder)
    return on_folder


def encrypt(clear=OLD, in_use=OLD, **fields):
    order = Encrypt(
        tenant_id="acme",
        family="family",
        layers=list(OLD),
        clear=list(clear),
        in_use=list(in_use),
        sealed_keys=sealed_keys([*clear, CHUNK_SECRET]),
        database_id="db",
        expires_at=datetime.now(UTC) + timedelta(hours=1),
    )
    return replace(order, **fields)


async def finish(snapshotter, **fields):
    (report,) = await snapshotter.answers(encrypt(**fields))
    assert (report.error, report.cleaned) == (None, list(OLD))
    assert not in_clear(snapshotter)


async def assert_whole(snapshotter, layers, names=OLD, **fields):
    layers.evict()
    for name in names:
        await snapshotter.fetch(name, **fields)
        facts = layer_facts(layers.layer_cache, name)
        assert losses(recorded(RELEASED, "layers")[name], facts) == []


def meanwhile(monkeypatch, snapshotter, method, matches, action):
    """Runs `action` just before the snapshotter's first matching request."""
    request, pending = getattr(snapshotter.objects, method), [action]
    done = asyncio.Event()

    async def delayed(key, *arguments):
        if matches(key):
            if pending:
                await pending.pop()()
                done.set()
            await done.wait()
        return await request(key, *arguments)

    monkeypatch.setattr(snapshotter.objects, method, delayed)
    return done


@pytest.fixture
def elsewhere(old, store_folder, tmp_path):
    """Another worker's snapshotter, on the same store."""
    return Snapshotter(str(store_folder), tmp_path / "elsewhere")


async def test_released_layers_are_encrypted_in_place(snapshotter, layers):
    put_released_objects(snapshotter)
    before, public = snapshotter.sizes("tenants"), snapshotter.sizes("public")
    clear_manifest = read(snapshotter, f"{FAMILY}/child/manifest")
    assert in_clear(snapshotter) == before.keys()
    await assert_whole(snapshotter, layers, may_be_clear=OLD)
    await finish(snapshotter)
    await assert_whole(snapshotter, layers)
    after = snapshotter.sizes("tenants")
    assert len(after) == len(before), "the child still shares its parent's chunks"
    await finish(snapshotter)
    assert (snapshotter.sizes("tenants"), snapshotter.sizes("public")) == (after, public)

    put_released_objects(snapshotter)
    layers.evict()
    failure = await snapshotter.failure("fetch", "child")
    assert (failure.cause, "is in clear" in failure.message) == ("snapshot_damaged", True)
    await finish(snapshotter, clear=["parent", "child"])
    obstore.put(snapshotter.raw, f"{FAMILY}/child/manifest", clear_manifest)
    await snapshotter.answers(encrypt(clear=[]))
    assert (await snapshotter.failure("fetch", "child")).cause == "snapshot_damaged"


async def test_a_new_layer_on_a_clear_parent_needs_none_of_its_chunks(old, layers):
    await old.fetch("child", may_be_clear=OLD)
    expected = layers.contents(layers.make("new", "child", memory=[layers.noise(0, 9)], disk=[]))
    assert (await old.store("new", may_be_clear=["child"])).public_layers == ("base", "image")
    assert not any("/new/" in key for key in in_clear(old))
    assert (await old.collect(["new"], list(OLD))).emptied == list(OLD)
    layers.evict()
    await old.fetch("new")
    assert layers.contents("new") == expected


async def test_a_crash_before_any_write_loses_nothing(old, layers, monkeypatch):
    await finish(old)
    clean = old.sizes("tenants").keys()
    for allowed in itertools.count():
        put_released_objects(old)
        writes = itertools.count()

        def dying(request, allowed=allowed, writes=writes):
            async def call(*arguments):
                if next(writes) >= allowed:
                    raise RuntimeError("the process is dead")
                await request(*arguments)

            return call

        with monkeypatch.context() as crashing:
            for name in ("put", "delete", "make_durable"):
                crashing.setattr(old.objects, name, dying(getattr(old.objects, name)))
            (report,) = await old.answers(encrypt())
        await assert_whole(old, layers, may_be_clear=OLD)
        await finish(old)
        assert old.sizes("tenants").keys() == clean
        if report:
            break
    await assert_whole(old, layers)
    assert allowed > 2 * len(OLD)


def is_clear_chunk(key):
    return key.startswith(FAMILY) and not key.endswith(("manifest", ".enc", ".new"))


async def test_a_fetch_that_loses_its_clear_chunks_starts_again(
    old, elsewhere, layers, monkeypatch
):
    raced = meanwhile(monkeypatch, old, "get", is_clear_chunk, lambda: finish(elsewhere))
    await assert_whole(old, layers, ["child"], may_be_clear=OLD)
    assert raced.is_set()


@pytest.mark.parametrize("method", ["get", "replace"])
async def test_two_runs_at_once_agree(old, elsewhere, layers, monkeypatch, method):
    matches = is_clear_chunk if method == "get" else lambda key: key.endswith("manifest")
    raced = meanwhile(monkeypatch, old, method, matches, lambda: finish(elsewhere))
    await finish(old)
    await assert_whole(old, layers)
    assert raced.is_set()


async def test_a_collection_keeps_the_chunks_of_a_manifest_to_come(
    old, elsewhere, layers, monkeypatch
):
    async def collect():
        assert (await elsewhere.collect(["child"], ["parent"])).emptied == []

    await collect()
    raced = meanwhile(monkeypatch, old, "replace", lambda key: key.endswith("manifest"), collect)
    await finish(old, in_use=["child"])
    await collect()
    await assert_whole(old, layers, ["child"])
    assert raced.is_set() and old.sizes(f"{FAMILY}/parent")


async def test_a_damaged_layer_is_left_as_it_is(old, layers):
    originals = {key: read(old, key) for key in old.sizes(f"{FAMILY}/child")}
    for harmed in (
        max(originals.keys() - {f"{FAMILY}/child/manifest"}),
        f"{FAMILY}/child/manifest",
    ):
        put_released_objects(old)
        obstore.delete(old.raw, harmed)
        (report,) = await old.answers(encrypt())
        assert (report.encrypted, report.cleaned) == (["parent"], [])
        assert "missing" in report.error
        obstore.put(old.raw, harmed, originals[harmed])
        await assert_whole(old, layers, may_be_clear=["child"])
        await finish(old, clear=["child"])
        await assert_whole(old, layers)


async def test_a_late_order_or_another_databases_rewrites_nothing(old):
    obstore.put(old.raw, "database-id", b"db\n")
    before = old.sizes()
    assert await old.answers(encrypt(expires_at=datetime.now(UTC))) == [None]
    (report,) = await old.answers(encrypt(database_id="other"))
    assert (report.encrypted, "another database" in report.error) == ([], True)
    assert old.sizes() == before


@pytest.mark.parametrize("source_is_clear", [True, False])
async def test_a_copy_is_encrypted_under_its_own_regions_key(
    old, layers, data_dir, tmp_path, source_is_clear
):
    if not source_is_clear:
        await finish(old)
    there = Snapshotter(str(tmp_path / "there"), data_dir, {"eu": old.objects})
    source = Layer(
        id="child",
        family="family",
        instance="i",
        worker_id="w",
        capture=CAPTURE,
        stored_bytes=0,
        public_layers=("base", "image"),
    )
    await there.store(
        "copy",
        family="new",
        foreign=ForeignLayer("eu", source),
        sealed_keys=sealed_keys(["copy", "child"]),
        may_be_clear=["child"] if source_is_clear else [],
    )
    shutil.rmtree(tmp_path / "store")
    assert not in_clear(there)
    await there.fetch("copy", family="new")
    expected = recorded(RELEASED, "layers")["child"]
    assert losses(expected, layer_facts(layers.layer_cache, "copy")) == []
