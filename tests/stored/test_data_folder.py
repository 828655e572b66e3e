import json
import os
import shutil

import pytest

from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_shared.protocol.layers import DRIVE_CHANGES_FILE
from sandlot_shared.runtime import keys
from sandlot_snapshotter import drafts
from sandlot_snapshotter.repository import Keyring, Repository
from sandlot_worker.microvm.volumes import drive_changes
from sandlot_worker.sandboxes.records import RecordStore
from tests.snapshotter.conftest import DATA_KEY, Snapshotter
from tests.stored.reading import (
    DRIVE_CONTENT,
    KEY,
    drive_with,
    fixtures_with,
    layer_facts,
    losses,
    machine_files,
    plain,
    recorded,
    rows_of,
    worker_layout,
)


def written(path):
    return json.loads(path.read_bytes())


async def test_layers_are_fetched_to_the_recorded_bytes(stored, tmp_path, monkeypatch):
    # A copy has the same bytes, and needs no volume with reflinks.
    monkeypatch.setattr(drafts, "reflink", shutil.copyfile)
    snapshotter = Snapshotter(str(stored / "snapshots"), tmp_path / "empty")
    snapshotter.layer_cache.root.mkdir(parents=True)
    snapshotter.layer_cache.drafts.mkdir()
    (cell,) = rows_of(stored, "cell")
    clear = ("child", "parent") if recorded(stored, "versions")["manifest"] == 1 else ()
    expected = recorded(stored, "layers")
    for layer_id in [each for each in reversed(expected) if each not in ("image", "base")]:
        memory = "memory" in expected[layer_id]["sha256"]
        await snapshotter.fetch(
            layer_id, database_id=cell["database_id"], may_be_clear=clear, memory=memory
        )
    assert (
        losses(expected, {each: layer_facts(snapshotter.layer_cache, each) for each in expected})
        == []
    )
    if "reader" in expected:
        drive = drive_with(tmp_path, bytes(len(DRIVE_CONTENT)))
        drive_changes.apply(snapshotter.layer_cache.folder("reader") / DRIVE_CHANGES_FILE, [drive])
        assert drive.file.read_bytes() == DRIVE_CONTENT


@pytest.mark.parametrize(
    "stored", fixtures_with("facts/peers.json"), indirect=True, ids=lambda path: path.name
)
async def test_a_copys_chunks_still_name_their_originals(stored, tmp_path):
    objects = Snapshotter(str(stored / "snapshots"), tmp_path).objects
    keyring = Keyring({each: keys.layer_key(DATA_KEY, each) for each in ("copy", "commit")})
    family = Repository.of_family(objects, "acme", "family", keyring)
    copy, original = [await family.require_manifest(each) for each in ("copy", "commit")]
    origins = {f"{each.owner}/{each.digest}" for each in original.chunks()}
    assert origins and {each.copied_from for each in copy.chunks()} == origins


def test_the_data_folders_marker_loads_whole(stored):
    assert losses(written(stored / "sandlot-data.json"), plain(DataFolder(stored).marker())) == []


def test_a_cached_layers_description_loads_whole(stored):
    layer_cache = worker_layout(stored).layer_cache
    for folder in (stored / "worker/volume/shelf").iterdir():
        expected = written(folder / "layer.json")
        assert losses(expected, plain(layer_cache.describe(folder.name))) == []


def test_the_workers_records_load_whole(stored):
    saved = map(written, stored.glob("worker/records/*.json"))
    expected = {each["order"]["sandbox_id"]: each for each in saved}
    os.close(worker_layout(stored).lock())
    records = RecordStore(str(stored))
    assert records.database_id() == rows_of(stored, "cell")[0]["database_id"]
    held = {each.order.sandbox_id: each for each in records.held()}
    assert expected and losses(expected, plain(held)) == []
    for sandbox_id, record in held.items():
        env = keys.open_env(keys.worker_key(KEY, "w2"), sandbox_id, record.order.sealed_env)
        assert env == {"A": "b"}


def test_a_machines_records_load_whole(stored):
    expected = [written(stored / f"worker/machines/m1/{e}.json") for e in ("machine", "process")]
    machine = machine_files(stored)
    assert losses(expected, plain([machine.record(), machine.process_id()])) == []
