import asyncio
import subprocess
from contextlib import contextmanager

import obstore
import pytest

from sandlot_shared.domain.errors import Failed
from sandlot_shared.runtime.settings import SettingsError
from sandlot_snapshotter import manifest, object_store
from sandlot_snapshotter.location import store_location
from tests.snapshotter.conftest import Snapshotter
from tests.snapshotter.layers import MIB, Layers
from tests.support import soak_only

HARMS = {
    "flipped": lambda snapshotter, key: snapshotter.flip_a_bit(key),
    "cut": lambda snapshotter, key: obstore.put(snapshotter.raw, key, b"short"),
    "deleted": lambda snapshotter, key: obstore.delete(snapshotter.raw, key),
}


@contextmanager
def small_filesystem(path):
    path.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("snapshotter", ["folder", soak_only("s3")], indirect=True)
async def test_damage_is_refused_and_not_inherited(snapshotter, layers, harm):
    parent = layers.make_base()
    await snapshotter.store(layers.make("plain", parent, memory=[], disk=[]))
    for number, target in enumerate(["own chunk", "own manifest", "public/base", "public/image"]):
        old = layers.make(f"old{number}", parent, memory=[layers.noise(MIB, MIB)], disk=[])
        await snapshotter.store(old)
        folder = target if "/" in target else f"tenants/acme/family/{old}"
        key = f"{folder}/manifest" if "manifest" in target else snapshotter.largest(folder)
        HARMS[harm](snapshotter, key)
        aside = layers.layer_cache.root.rename(layers.layer_cache.root.with_name("aside"))
        layers.layer_cache.root.mkdir()
        assert (await snapshotter.failure("fetch", old)).cause == "snapshot_damaged"
        assert not layers.layer_cache.folder(old).exists()
        layers.evict()
        aside.rename(layers.layer_cache.root)

        new = layers.make(f"new{number}", old, memory=[], disk=[])
        expected = layers.contents(new)
        await snapshotter.store(new)
        layers.evict()
        await snapshotter.fetch(new)
        assert layers.contents(new) == expected
        await snapshotter.fetch("plain")  # Brings the public layers back.


async def test_a_base_that_is_nowhere_is_done_without(snapshotter, layers):
    await snapshotter.store(layers.make("one", layers.make_base(), memory=[], disk=[]))
    expected = layers.contents(layers.make("two", "one", memory=[], disk=[]))
    await snapshotter.collect([], ["base", "image"], tenant_id=None, family=None)
    layers.evict("base", "image")
    assert (await snapshotter.store("two")).public_layers == ()
    layers.evict()
    await snapshotter.fetch("two")
    assert layers.contents("two") == expected


async def test_a_full_folder(tmp_path, data_dir, layers):
    layers.make("one", disk=[layers.noise(0, 6 * MIB)])
    with small_filesystem(tmp_path / "small"):
        snapshotter = Snapshotter(str(tmp_path / "small"), data_dir)
        assert (await snapshotter.failure("store", "one")).cause == "store_full"
        assert not (layers.layer_cache.folder("one") / "stored").exists()
        assert (await snapshotter.collect([], ["one"])).emptied == ["one"]
        await snapshotter.store(layers.make("two", disk=[layers.noise(0, MIB)]))


async def test_a_full_layer_cache(on_folder, layers, tmp_path, store_folder):
    await on_folder.store(layers.make("one", disk=[layers.noise(0, 6 * MIB)]))
    other = Snapshotter(str(store_folder), tmp_path / "other")
    with small_filesystem(other.layer_cache.root.parent):
        other.layer_cache.root.mkdir()
        other.layer_cache.drafts.mkdir()
        assert (await other.failure("fetch", "one")).cause == "host_disk_full"
        assert not Layers(other.layer_cache).contents("one")


async def test_an_outage(on_s3, s3, layers, monkeypatch):
    monkeypatch.setattr(object_store, "_PATIENCE_S", 0.3)
    expected = layers.contents(layers.make("one", disk=[layers.noise(0, MIB)]))
    await on_s3.store("one")
    layers.evict()
    layers.make("two", disk=[layers.noise(0, MIB)])
    s3.stop()
    try:
        assert (await on_s3.failure("store", "two")).cause == "store_unreachable"
        assert (await on_s3.failure("fetch", "one")).cause == "store_unreachable"
    finally:
        s3.start()
    monkeypatch.setattr(object_store, "_PATIENCE_S", 30)
    await on_s3.store("two")
    await on_s3.fetch("one")
    assert layers.contents("one") == expected


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("AWS_SECRET_ACCESS_KEY", "wrong-secret", "SignatureDoesNotMatch"),
        ("SANDLOT_STORE_URL", "s3://absent/prefix", "NoSuchBucket"),
    ],
)
async def test_a_bucket_that_refuses(s3, data_dir, layers, monkeypatch, name, value, reason):
    variables = s3.new_bucket() | {name: value}
    for each in variables.items():
        monkeypatch.setenv(*each)
    snapshotter = Snapshotter(variables["SANDLOT_STORE_URL"], data_dir)
    layers.make("one", disk=[9])
    for direction, layer_id in (("store", "one"), ("fetch", "two")):
        failure = await snapshotter.failure(direction, layer_id)
        assert failure.cause == "store_unreachable"
        assert failure.message == f"cannot use the object store: {reason}"


async def test_a_job_ends_at_its_deadline(on_folder, layers, monkeypatch):
    await on_folder.store(layers.make("one", disk=[layers.noise(0, MIB)]))
    layers.evict()
    get = on_folder.objects.get

    def stall(key, limit):
        return get(key, limit) if key.endswith(("manifest", "-id")) else asyncio.Event().wait()

    monkeypatch.setattr(on_folder.objects, "get", stall)
    assert (await on_folder.failure("fetch", "one", timeout_s=0.3)).cause == "timed_out"


async def test_what_cannot_be_understood_is_the_workers_error(on_folder, layers, monkeypatch):
    assert (
        "not in this worker's layer cache" in (await on_folder.failure("store", "absent")).message
    )
    with monkeypatch.context() as newer:
        newer.setattr(manifest, "VERSION", 3)
        await on_folder.store(layers.make("one", disk=[9]))
    layers.evict()
    failure = await on_folder.failure("fetch", "one")
    assert (failure.cause, "format 3" in failure.message) == ("worker_error", True)


async def test_ids_are_checked(on_folder, layers):
    await on_folder.store(layers.make("one", disk=[9]))
    before = on_folder.sizes()
    for bad in ("..", "a/b", "", "one\n"):
        for direction in ("store", "fetch"):
            assert "not a valid id" in (await on_folder.failure(direction, bad)).message
            assert (
                "not a valid id" in (await on_folder.failure(direction, "one", family=bad)).message
            )
        assert await on_folder.collect([], ["one", bad]) is None
    assert await on_folder.collect([], ["one"], family=None) is None
    assert on_folder.sizes() == before


@pytest.mark.parametrize("url", ["gs://bucket", "s3://", "s3://me:secret@bucket", "s3://b/../c"])
def test_a_wrong_store_url_is_refused(url):
    with pytest.raises(SettingsError, match=r"must be a folder or s3://bucket/prefix$"):
        store_location(url, "/data")


async def test_a_folder_store_leaves_room_for_its_neighbours(tmp_path, data_dir, layers):
    with small_filesystem(small := tmp_path / "small"):
        store = Snapshotter(str(small), data_dir).objects
        with pytest.raises(Failed, match="full"):
            for number in range(100):
                await store.put(f"tenants/{number}", bytes(64 * 1024))
        (small / "database").write_bytes(bytes(3 * MIB // 8))
        with pytest.raises(Failed, match="the object store is full"):
            await store.check("w")


def test_a_shared_folder_stays_open_but_for_the_stores_own_parts(store_folder, data_dir):
    for name in ("", "tenants", "photos"):
        (store_folder / name).mkdir()
        (store_folder / name).chmod(0o755)
    object_store.open_object_store(str(store_folder), str(data_dir))
    modes = [(store_folder / name).stat().st_mode & 0o777 for name in ("", "tenants", "photos")]
    assert modes == [0o755, 0o700, 0o755]
