"""Records a new fixture with this checkout's code: python -m tests.stored.record tests/stored/v6"""

import asyncio
import inspect
import json
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import msgspec

from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_shared.domain.events import ForeignLayer, Layer
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import DESCRIPTION_FILE, DRIVE_CHANGES_FILE, Description
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.processes import ProcessId
from sandlot_shared.store import open_store
from sandlot_shared.store.config import data_keys, tenants
from sandlot_shared.store.log import outbox
from sandlot_worker.microvm.host.cgroups import Cgroup
from sandlot_worker.microvm.records import MachineRecord
from sandlot_worker.microvm.vmm.interface import BOOT_DEVICES
from sandlot_worker.microvm.volumes import drive_changes
from sandlot_worker.sandboxes.records import RecordStore, SandboxRecord
from tests.server_fixtures import servers
from tests.snapshotter.conftest import Snapshotter, sealed_keys
from tests.snapshotter.layers import PAGE
from tests.snapshotter.layers import PLATFORM as WITHOUT_DEVICES
from tests.stored import configured, drained, histories, peers, reading
from tests.unit.domain.model import CAPTURE

SIZE = Size(2, 256, 2048)
PLATFORM = msgspec.structs.replace(WITHOUT_DEVICES, devices=BOOT_DEVICES)
# A letter is a page of its own content, and a dot one of zeros.
LAYERS = {
    "image": (None, {"disk": "abcd"}),
    "base": ("image", {"disk": "aBcd", "memory": "efgh", "device-state": "i"}),
    "parent": ("base", {"disk": "aBjd", "memory": "klm.", "device-state": "n"}),
    "child": ("parent", {"disk": ".Bjd.o", "memory": "kpm.", "device-state": "q"}),
    "volume": (None, {"disk": "rs.t"}),
    "commit": ("volume", {"disk": "ru.t.v"}),
    "reader": ("child", {"disk": ".Bjd.o", "memory": "kpmw", "device-state": "x"}),
}
PUBLIC = ("image", "base")


async def record(folder, database_url):
    """Raises `FileExistsError` rather than rewrite a fixture."""
    folder.mkdir()
    store = await open_store(database_url, reading.REGION)
    try:
        held = [await histories.fill(store), *await drained.fill(store)]
        await peers.fill(store)
        await configured.fill(store)
        await data_keys.ensure(store, reading.KEY, await tenants.find_tenant(store, reading.TENANT))
        await outbox.pending(store, 1000)  # This numbers the last events.
        await _dump(store, folder / "database")
        facts = {
            "versions": reading.versions(),
            "defaults": reading.omitted_defaults(),
            "peers": await reading.peer_facts(store),
            "projections": await reading.projection_facts(store),
            "sealed": await reading.sealed_facts(store),
            "configured": await reading.configured_facts(store),
            "layers": await _store_layers(folder, store.database_id),
        }
    finally:
        await store.close()
    _write_worker(folder, store.database_id, held)
    _write_marker(folder)
    (folder / "facts").mkdir()
    for name, value in facts.items():
        (folder / "facts" / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


async def _dump(store, folder):
    """A file for each table that has rows: a line of column names, then a line for each row."""
    folder.mkdir()
    tables = await store.pool.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    for (table,) in tables:
        query = f"SELECT to_json(t) FROM (SELECT * FROM {table} ORDER BY {table}) AS t"
        if rows := [json.loads(row[0]) for row in await store.pool.fetch(query)]:
            lines = [list(rows[0]), *(list(row.values()) for row in rows)]
            (folder / f"{table}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(lines))


async def _store_layers(folder, database_id):
    """The facts are of the files that went in, so they owe nothing to the code that fetches."""
    with tempfile.TemporaryDirectory() as data_dir:
        snapshotter = Snapshotter(str(folder / "snapshots"), data_dir)
        for layer_id in LAYERS:
            _cache_layer(snapshotter.layer_cache, layer_id)
            if layer_id == "reader":
                _save_drive_changes(snapshotter.layer_cache.folder(layer_id), Path(data_dir))
            if layer_id not in PUBLIC:
                await snapshotter.store(layer_id, database_id=database_id)
        for layer_id in ("child", "commit"):
            kept = reading.worker_layout(folder).layer_cache.folder(layer_id)
            kept.mkdir(parents=True)
            shutil.copy(snapshotter.layer_cache.folder(layer_id) / DESCRIPTION_FILE, kept)
        await _copy_layer(snapshotter.objects, folder, data_dir, database_id)
        facts = {each: reading.layer_facts(snapshotter.layer_cache, each) for each in LAYERS}
        return facts | {"copy": facts["commit"]}


async def _copy_layer(objects, folder, data_dir, database_id):
    """Copies `commit` as if from another region, for which the same store stands in."""
    copier = Snapshotter(str(folder / "snapshots"), data_dir, {reading.PEER: objects})
    source = Layer(
        id="commit",
        family="family",
        instance="i",
        worker_id="w1",
        capture=CAPTURE,
        stored_bytes=0,
        public_layers=(),
    )
    await copier.store(
        "copy",
        foreign=ForeignLayer(reading.PEER, source),
        sealed_keys=sealed_keys(["copy", "commit"]),
        database_id=database_id,
    )


def _cache_layer(layer_cache, layer_id):
    (parent, files), changed = LAYERS[layer_id], {}
    layer_cache.folder(layer_id).mkdir(parents=True)
    for name, letters in files.items():
        (layer_cache.folder(layer_id) / name).write_bytes(b"".join(map(_page, letters)))
        if parent and (before := LAYERS[parent][1].get(name)):
            differing = [n for n, letter in enumerate(letters) if letter != before[n : n + 1]]
            changed[name] = [(n * PAGE, PAGE) for n in differing]
    description = Description(
        id=layer_id,
        public=layer_id in PUBLIC,
        parent=parent,
        parent_is_public=parent in PUBLIC,
        changed=changed,
        size=SIZE if "memory" in files else None,
        platform=PLATFORM if "memory" in files else None,
    )
    (layer_cache.folder(layer_id) / DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))


def _save_drive_changes(layer_folder, scratch):
    drive = reading.drive_with(scratch, reading.DRIVE_CONTENT)
    drive_changes.save({0: drive}, layer_folder / DRIVE_CHANGES_FILE)


def _page(letter):
    return bytes(PAGE) if letter == "." else f"page {letter}.\n".encode() * (PAGE // 8)


def _write_worker(data_dir, database_id, held):
    os.close(reading.worker_layout(data_dir).lock())
    (data_dir / "worker" / "host.lock").unlink()
    records = RecordStore(str(data_dir))
    records.remember_database(database_id)
    for order, report in held:
        sealed = keys.seal_env(keys.worker_key(reading.KEY, "w2"), order.sandbox_id, {"A": "b"})
        sent = msgspec.structs.replace(order, sealed_env=sealed, database_id=database_id)
        records.save(SandboxRecord(sent, report, 1234.5))
    machine = reading.machine_files(data_dir)
    cgroup = Cgroup(1, "cpu/m1", "memory/m1", "pids/m1")
    machine.create(
        MachineRecord(
            size=SIZE, source="snapshot", platform=PLATFORM, cgroup=cgroup, base_digest="base"
        )
    )
    with mock.patch.object(ProcessId, "of", return_value=ProcessId(4321, 99, "some-boot")):
        machine.save_process(4321)


def _write_marker(data_dir):
    with tempfile.TemporaryDirectory() as empty:
        DataFolder(Path(empty)).claim("w2")
        DataFolder(Path(empty)).note_joined()
        shutil.copy(Path(empty, "sandlot-data.json"), data_dir)


if __name__ == "__main__":
    (target,) = sys.argv[1:]
    with contextmanager(inspect.unwrap(servers))() as started:
        asyncio.run(record(Path(target), started.new_database()))
