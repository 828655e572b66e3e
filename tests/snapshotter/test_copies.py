"""A second copy of a sandbox from another region."""

import obstore

from sandlot_shared.domain.events import ForeignLayer, Layer
from tests.bus.conftest import CAPTURE
from tests.snapshotter.conftest import Snapshotter, sealed_keys
from tests.snapshotter.layers import MIB, PAGE


async def test_it_sends_only_what_the_first_lacks(on_folder, layers, data_dir, tmp_path):
    there = Snapshotter(str(tmp_path / "there"), data_dir, {"eu": on_folder.objects})

    async def copy(source_id, parent_id=None):
        facts = {"instance": "i", "worker_id": "w", "stored_bytes": 0, "public_layers": ()}
        source = Layer(id=source_id, family="family", capture=CAPTURE, **facts)
        layer_id = f"copy-of-{source_id}"
        return await there.store(
            layer_id,
            family="new",
            parent_id=parent_id,
            foreign=ForeignLayer("eu", source),
            sealed_keys=sealed_keys([layer_id, source_id, parent_id]),
        )

    await on_folder.store(layers.make("one", disk=[layers.noise(0, 8 * MIB)]))
    await on_folder.store(layers.make("two", "one", disk=[layers.noise(MIB, PAGE)]))
    await on_folder.store(layers.make("three", "two", disk=[layers.noise(3 * MIB, PAGE)]))
    assert (await copy("one")).stored_bytes > 8 * MIB
    assert (await copy("two", "copy-of-one")).stored_bytes < 8 * PAGE
    obstore.delete(there.raw, there.largest("tenants/acme/new/copy-of-one"))
    assert MIB < (await copy("three", "copy-of-two")).stored_bytes < 3 * MIB

    await there.collect(["copy-of-three"], ["copy-of-one", "copy-of-two"], family="new")
    await there.fetch("copy-of-three", family="new")
    assert layers.contents("copy-of-three") == layers.contents("three")
