"""What a drain needs: a fetch of only what has changed, and a pre-copy that gets out of the way."""

import asyncio

import pytest

from sandlot_shared.domain.errors import Cause
from tests.snapshotter.conftest import transfer
from tests.snapshotter.layers import MIB, PAGE

SIZE = 16 * MIB


@pytest.fixture
def downloads(on_folder, monkeypatch):
    """The keys of the chunks of tenants that have been read."""
    keys, get = [], on_folder.objects.get

    async def noting(key, limit_bytes):
        if key.endswith(".enc"):
            keys.append(key)
        return await get(key, limit_bytes)

    monkeypatch.setattr(on_folder.objects, "get", noting)
    return keys


async def ahead_and_rest(snapshotter, layers):
    layers.make("ahead", layers.make_base(), memory=[layers.noise(0, SIZE)], disk=[])
    layers.make("rest", "ahead", memory=layers.pages(5, SIZE), disk=layers.pages(5, SIZE))
    expected = layers.contents("rest")
    for name in ("ahead", "rest"):
        await snapshotter.store(name)
    layers.evict()
    await snapshotter.fetch("ahead")
    return expected


async def test_it_downloads_only_what_the_cached_layer_lacks(on_folder, layers, downloads):
    expected = await ahead_and_rest(on_folder, layers)
    ahead = layers.contents("ahead")
    downloads.clear()
    await on_folder.fetch("rest", parent_id="ahead")
    assert {key.split("/")[3] for key in downloads} == {"rest"}
    assert (layers.contents("rest"), layers.contents("ahead")) == (expected, ahead)


@pytest.mark.parametrize("loss", ["evicted", "only its disk", "manifest damaged"])
async def test_it_does_without_the_cached_layer(on_folder, layers, loss):
    expected = await ahead_and_rest(on_folder, layers)
    if loss == "manifest damaged":
        on_folder.flip_a_bit("tenants/acme/family/ahead/manifest")
    else:
        layers.evict("ahead")
    if loss == "only its disk":
        await on_folder.fetch("ahead", memory=False)
    await on_folder.fetch("rest", parent_id="ahead")
    assert layers.contents("rest") == expected


async def test_what_it_downloads_is_still_checked(on_folder, layers):
    await ahead_and_rest(on_folder, layers)
    on_folder.flip_a_bit(on_folder.largest("tenants/acme/family/rest"))
    failure = await on_folder.failure("fetch", "rest", parent_id="ahead")
    assert failure.cause == Cause.SNAPSHOT_DAMAGED
    assert not layers.layer_cache.folder("rest").exists()


@pytest.mark.parametrize("has_base", [True, False])
async def test_any_layer_of_a_family_becomes_any_other(on_folder, layers, has_base):
    """Ancestors, descendants and siblings, with zeros, holes and files that shrink and grow."""
    size, expected = 4 * MIB, {}
    base = layers.make_base(size, size) if has_base else None
    whole = [size, layers.noise(MIB, 2 * MIB)]
    family = {
        "root": (base, whole),
        "child": ("root", layers.churn(size)),
        "sibling": ("root", layers.churn(size)),
        "grown": ("child", [2 * size, layers.noise(size + PAGE, MIB)]),
        "emptied": ("grown", [(size, size)]),
        "shrunk": ("sibling", [size // 2 + 1]),
    }
    for name, (parent, edits) in family.items():
        expected[name] = layers.contents(layers.make(name, parent, disk=edits))
        await on_folder.store(name)
    layers.evict(*family)
    for cached in family:
        await on_folder.fetch(cached, memory=False)
        for wanted in family.keys() - {cached}:
            await on_folder.fetch(wanted, parent_id=cached, memory=False)
            assert layers.contents(wanted) == expected[wanted], f"{wanted} from {cached}"
            layers.evict(wanted)
        layers.evict(cached)


async def test_a_precopy_is_dropped_for_another_transfer_of_its_sandbox(on_folder, layers):
    for name in ("ahead", "other", "whole"):
        layers.make(name, disk=[layers.noise(0, MIB)])
    dropped = transfer("store", "ahead", is_precopy=True)
    others = transfer("store", "other", is_precopy=True, sandbox_id="another")
    on_folder.jobs.accept(dropped)
    await asyncio.sleep(0)
    reports = await on_folder.answers(dropped, others, transfer("store", "whole"))
    assert [bool(each and not each.failure) for each in reports] == [False, True, True]
    assert "tenants/acme/family/ahead/manifest" not in on_folder.sizes()
