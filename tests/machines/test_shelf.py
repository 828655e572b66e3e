import os
from types import SimpleNamespace

import msgspec
import pytest

from sandlot_shared.layers import Description, Shelf
from sandlot_worker.machines import shelf as shelf_module
from sandlot_worker.machines.shelf import ShelfKeeper

GIB = 1024**3


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf_module, "FETCHED_GRACE_S", 0)
    made = Shelf(str(tmp_path))
    made.root.mkdir(parents=True)
    made.drafts.mkdir()
    return made


def keeper_of(shelf, cache_gib, shortfall=0):
    return ShelfKeeper(shelf, SimpleNamespace(take_shortfall=lambda: shortfall), cache_gib)


def put(shelf, name, *, stored=True, public=False, parent=None):
    """A layer that has changed 1 GiB, and was used after all that were put before it."""
    folder = shelf.folder(name)
    folder.mkdir()
    changed = {"disk": [(0, GIB)]}
    description = Description(
        id=name, public=public, parent=parent, parent_is_public=bool(parent), changed=changed
    )
    (folder / "layer.json").write_bytes(msgspec.json.encode(description))
    (folder / "disk").touch()
    if stored:
        (folder / "stored").touch()
    os.utime(folder, (0, len(os.listdir(shelf.root))))


@pytest.mark.parametrize(
    ("cache_gib", "shortfall", "max_layers"), [(3.5, 0, 256), (99, GIB, 256), (99, 0, 3)]
)
async def test_the_least_recently_used_stored_layer_goes_first(
    shelf, monkeypatch, cache_gib, shortfall, max_layers
):
    monkeypatch.setattr(shelf_module, "MAX_LAYERS", max_layers)
    put(shelf, "unstored", stored=False)
    for name in ("used", "old", "new"):
        put(shelf, name)
    keeper = keeper_of(shelf, cache_gib, shortfall)
    keeper.note_use("used")
    await keeper.tidy([])
    assert sorted(keeper.tenants_layers()) == ["new", "unstored", "used"]
    assert os.listdir(shelf.drafts) == []


async def test_public_layers_stay_while_needed_and_a_layer_while_it_is_read(shelf):
    put(shelf, "image", public=True)
    put(shelf, "base", public=True, parent="image")
    put(shelf, "spare", public=True, parent="image")
    put(shelf, "layer", stored=False, parent="base")
    keeper = keeper_of(shelf, 0)
    with keeper.pinned("layer"):
        await keeper.tidy(["layer"])
    assert sorted(os.listdir(shelf.root)) == ["base", "image", "layer"]
    assert keeper.public_layers() == {"base", "image"}
    await keeper.tidy([])
    assert os.listdir(shelf.root) == []


async def test_with_no_cache_only_a_layer_that_was_just_fetched_stays(shelf, monkeypatch):
    monkeypatch.setattr(shelf_module, "FETCHED_GRACE_S", 3600)
    put(shelf, "fetched")
    put(shelf, "captured")
    keeper = keeper_of(shelf, 0)
    keeper.note_made_here(["captured"])
    await keeper.tidy([])
    assert keeper.tenants_layers() == ["fetched"]
