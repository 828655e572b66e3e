import pytest
from msgspec.structs import replace

from sandlot_api.fleet import Fleet
from sandlot_shared.errors import Refusal
from sandlot_shared.events import Spec
from sandlot_shared.sizes import Size
from sandlot_shared.store import workers
from tests.store.samples import STATUS


async def test_a_larger_worker_counts_from_its_first_heartbeat(store):
    fleet, large = Fleet(store), Spec(template="base", queue_timeout_s=1, size=Size(cpus=8))
    with pytest.raises(Refusal, match="cpus"):
        await fleet.refuse_unless_fits(large)
    status = replace(STATUS, largest=replace(STATUS.largest, cpus=8))
    await workers.note_heartbeat(store, "w2", status, live=True)
    await fleet.refuse_unless_fits(large)
