import os
from types import SimpleNamespace

import msgspec
import pytest

from sandlot_shared.protocol.layers import Description, LayerCache
from sandlot_worker.microvm.layers import cache as cache_module
from sandlot_worker.microvm.layers.cache import LayerCacheManager

GIB = 1024**3


@pytest.fixture
def layer_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "FETCHED_GRACE_S", 0)
    made = LayerCache(str(tmp_path))
    made.root.mkdir(parents=True)
    made.drafts.mkdir()
    return made


def manager_of(layer_cache, cache_gib, shortfall=0):
    return LayerCacheManager(
        layer_cache, SimpleNamespace(take_shortfall=lambda: shortfall), cache_gib
    )


def put(layer_cache, name, *, stored=True, public=False, parent=None):
    """A layer that has changed 1 GiB, and was used after all that were put before it."""
    folder = layer_cache.folder(name)
    folder.mkdir()
    changed = {"disk": [(0, GIB)]}
    description = Description(
        id=name, public=public, parent=parent, parent_is_public=bool(parent), changed=changed
    )
    (folder / "layer.json").write_bytes(msgspec.json.encode(description))
    (folder / "disk").touch()
    if stored:
        (folder / "stored").touch()
    os.utime(folder, (0, len(os.listdir(layer_cache.root))))


@pytest.mark.parametrize(
    ("cache_gib", "shortfall", "max_layers"), [(3.5, 0, 256), (99, GIB, 256), (99, 0, 3)]
)
async def test_the_least_recently_used_stored_layer_goes_first(
    layer_cache, monkeypatch, cache_gib, shortfall, max_layers
):
    monkeypatch.setattr(cache_module, "MAX_LAYERS", max_layers)
    put(layer_cache, "unstored", stored=False)
    for name in ("used", "old", "new"):
        put(layer_cache, name)
    manager = manager_of(layer_cache, cache_gib, shortfall)
    manager.touch("used")
    await manager.evict([])
    assert sorted(manager.tenant_layers()) == ["new", "unstored", "used"]
    assert os.listdir(layer_cache.drafts) == []


async def test_public_layers_stay_while_needed_and_a_layer_while_it_is_read(layer_cache):
    put(layer_cache, "image", public=True)
    put(layer_cache, "base", public=True, parent="image")
    put(layer_cache, "spare", public=True, parent="image")
    put(layer_cache, "layer", stored=False, parent="base")
    manager = manager_of(layer_cache, 0)
    with manager.pinned("layer"):
        await manager.evict(["layer"])
    assert sorted(os.listdir(layer_cache.root)) == ["base", "image", "layer"]
    assert manager.public_layers() == {"base", "image"}
    await manager.evict([])
    assert os.listdir(layer_cache.root) == []


async def test_with_no_cache_only_a_layer_that_was_just_fetched_stays(layer_cache, monkeypatch):
    monkeypatch.setattr(cache_module, "FETCHED_GRACE_S", 3600)
    put(layer_cache, "fetched")
    put(layer_cache, "captured")
    manager = manager_of(layer_cache, 0)
    manager.end_grace(["captured"])
    await manager.evict([])
    assert manager.tenant_layers() == ["fetched"]
