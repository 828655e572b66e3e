import asyncio
import itertools
import shutil
from collections import defaultdict

import obstore
import pytest

from sandlot_shared.protocol.layers import LayerCache
from sandlot_shared.protocol.transfers import Collect, Progress, Transfer
from sandlot_shared.runtime import keys
from sandlot_snapshotter.jobs import Jobs
from sandlot_snapshotter.object_store import open_object_store
from sandlot_worker.microvm.host.datastore import mount_datastore, unmount_datastore
from tests.snapshotter.layers import Layers

WORKER_KEY = keys.new_key()
# The fixtures of stored data are encrypted with it, so it can never change.
DATA_KEY = bytes(range(32, 64))

_operations = itertools.count()


def sealed_keys(names, tenant_id="acme", data_key=DATA_KEY):
    named = {name: keys.layer_key(data_key, name) for name in names if name is not None}
    return keys.seal_keys(WORKER_KEY, keys.layers_context(tenant_id), named)


def transfer(direction, layer_id, **fields):
    names = [layer_id, fields.get("parent_id")]
    defaults = {
        "sandbox_id": "box",
        "operation_id": f"op{next(_operations)}",
        "tenant_id": "acme",
        "family": "family",
        "timeout_s": 120,
        "database_id": "db",
        "sealed_keys": sealed_keys(names, fields.get("tenant_id", "acme")),
    }
    return Transfer(direction=direction, layer_id=layer_id, **defaults | fields)


class Snapshotter:
    """The service without its bus, and a view of its store from outside."""

    def __init__(self, store_url, data_dir, peers=None):
        self.peers = peers
        self.objects = open_object_store(store_url, str(data_dir))
        self.raw = self.objects._store
        self.layer_cache = LayerCache(str(data_dir))
        self.progress = []
        self.reports = defaultdict(list)
        self.restart()

    def restart(self):
        self.jobs = Jobs(self.objects, self.layer_cache, WORKER_KEY, self._note, self.peers)

    async def _note(self, report):
        if isinstance(report, Progress):
            self.progress.append(report)
        else:
            self.reports[getattr(report, "operation_id", None)].append(report)

    async def answers(self, *orders):
        """Each order's report, or None, once all jobs have ended."""
        self.reports.clear()
        for order in orders:
            self.jobs.accept(order)
        await asyncio.gather(*self.jobs._running.values(), return_exceptions=True)
        assert not list(self.layer_cache.drafts.glob("*"))
        found = [self.reports[getattr(order, "operation_id", None)] for order in orders]
        assert all(len(reports) <= 1 for reports in found)
        return [reports[0] if reports else None for reports in found]

    async def failure(self, direction, layer_id, **fields):
        (report,) = await self.answers(transfer(direction, layer_id, **fields))
        assert report.failure
        return report.failure

    async def store(self, layer_id, **fields):
        if self.layer_cache.has(layer_id, memory=False):
            fields.setdefault("parent_id", self.layer_cache.describe(layer_id).parent)
        (report,) = await self.answers(transfer("store", layer_id, **fields))
        assert report.failure is None
        return report

    async def fetch(self, layer_id, **fields):
        (report,) = await self.answers(transfer("fetch", layer_id, **fields))
        assert report.failure is None

    async def collect(self, live, dead, **fields):
        defaults = {"tenant_id": "acme", "family": "family", "database_id": "db"}
        return (await self.answers(Collect(live=live, dead=dead, **defaults | fields)))[0]

    def sizes(self, prefix=None):
        return {each["path"]: each["size"] for each in obstore.list(self.raw, prefix).collect()}

    def largest(self, prefix):
        sizes = self.sizes(prefix)
        return max(sizes, key=sizes.get)

    def flip_a_bit(self, key):
        data = bytearray(obstore.get(self.raw, key).bytes())
        data[len(data) // 2] ^= 1
        obstore.put(self.raw, key, bytes(data))


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    path = tmp_path_factory.mktemp("snapshotter")
    datastore, image = path / "worker" / "volume", path / "volume.img"
    datastore.parent.mkdir()
    mount_datastore(datastore, image, 8)
    yield path
    unmount_datastore(datastore, image)
    shutil.rmtree(path)


@pytest.fixture
def layers(data_dir):
    layer_cache = LayerCache(str(data_dir))
    layer_cache.root.mkdir()
    layer_cache.drafts.mkdir()
    yield Layers(layer_cache)
    shutil.rmtree(layer_cache.root)
    shutil.rmtree(layer_cache.drafts)


@pytest.fixture
def store_folder(tmp_path):
    yield tmp_path / "store"
    shutil.rmtree(tmp_path / "store", ignore_errors=True)


@pytest.fixture
def on_folder(store_folder, data_dir, layers):
    return Snapshotter(str(store_folder), data_dir)


@pytest.fixture
def on_s3(s3, data_dir, layers, monkeypatch):
    variables = s3.new_bucket()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return Snapshotter(variables["SANDLOT_STORE_URL"], data_dir)


@pytest.fixture(params=["folder", "s3"])
def snapshotter(request):
    return request.getfixturevalue(f"on_{request.param}")
