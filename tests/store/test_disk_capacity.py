"""Disk is reserved in the transaction that places a sandbox."""

import asyncio

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.placement import Quota
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.config import quotas
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import writes
from sandlot_shared.store.projections.capacity import Overbooked
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from sandlot_shared.store.state import workers
from tests.store.samples import STATUS, projection_rows
from tests.store.steps import create, place_command
from tests.stored.histories import PLAIN, SandboxStream

DISK_MIB = Size().disk_mib


@pytest.fixture(autouse=True)
async def tenant(store):
    await store.pool.execute("INSERT INTO tenants (id, name) VALUES ('tn', 'tn')")


async def used(store):
    """Slots and disks, of the worker and then of the tenant."""
    holders = *await workers.list_workers(store), await quotas.account(store, "tn")
    return [(each.slots_used, each.disk_used_mib / DISK_MIB) for each in holders]


@pytest.mark.parametrize("limited", ["worker", "tenant"])
async def test_racing_placements_never_overfill_a_disk(store, limited):
    if limited == "worker":
        await workers.record_heartbeat(store, "w1", replace(STATUS, disk_mib=3 * DISK_MIB), True)
    else:
        await quotas.put(store, "tn", Quota(disk_mib=3 * DISK_MIB))
    ids = [await create(store) for _ in range(8)]
    places = (append(store, SANDBOXES, each, place_command(each)) for each in ids)
    results = await asyncio.gather(*places, return_exceptions=True)
    assert sum(isinstance(each, Overbooked) for each in results) == 5
    assert await used(store) == [(3, 3)] * 2


async def test_a_failed_sandbox_counts_for_its_tenants_disk_until_it_is_deleted(store):
    await quotas.put(store, "tn", Quota(disk_mib=DISK_MIB))
    box = SandboxStream(store, "tn", new_id(Kind.SANDBOX, "local"))

    async def holds(slots, disks):
        assert await used(store) == [(slots, slots), (slots, disks)]
        live = await projection_rows(store.pool)
        await writes.rebuild(store)
        assert await projection_rows(store.pool) == live

    await box.create(PLAIN)
    await box.report()
    await box.report(phase=Phase.STOPPED)
    await holds(0, 1)
    await box.request("wake", memory=False)
    await box.place()
    await holds(1, 1)
    await box.report()
    await box.capture("suspend")
    await holds(0, 0)
    await box.request("wake")
    await box.place()
    await box.report()
    await box.report(phase=Phase.STOPPED)
    await box.request("delete")
    await box.report()
    await holds(0, 0)
