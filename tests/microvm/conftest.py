import pytest

from sandlot_shared.domain.sizes import Size
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.records import MachineFiles
from tests.microvm.layer_support import Bench
from tests.vm_fixtures import eventually


@pytest.fixture
async def fill_pool(host, host_settings):
    """Fills the pool, and gives the pids of its clones. The pool is emptied after the test."""

    def clones():
        everything = MachineFiles.all_in(Layout(host_settings))
        return [files for files in everything if files.sandbox_id() is None]

    async def fill(count):
        host.set_pool(Size(), count)
        await eventually(lambda: host.pool_ready == count == len(clones()))
        return [files.process_id().pid for files in clones()]

    yield fill
    await fill(0)


@pytest.fixture
async def bench(host, host_settings):
    made = Bench(host, host_settings)
    yield made
    await made.clear()
