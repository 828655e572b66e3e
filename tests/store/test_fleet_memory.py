import pytest
from msgspec.structs import replace

from sandlot_api.usecases.worker_cache import WorkerCache
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.sizes import Size
from sandlot_shared.store.state import workers
from tests.store.samples import STATUS


async def test_a_larger_worker_counts_from_its_first_heartbeat(store):
    fleet, large = WorkerCache(store), Size(cpus=8)
    with pytest.raises(RequestError, match="cpus"):
        await fleet.require_fit(large)
    status = replace(STATUS, largest=replace(STATUS.largest, cpus=8))
    await workers.record_heartbeat(store, "w2", status, live=True)
    await fleet.require_fit(large)
