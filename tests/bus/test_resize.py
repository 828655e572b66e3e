"""A resize's quota and placement, through the SDK, with simulated workers."""

import asyncio

import pytest
from msgspec.structs import replace

from sandlot import AsyncClient, AsyncSandbox, OperationFailedError
from sandlot_shared.domain.placement import Quota
from sandlot_shared.store.config import quotas
from sandlot_shared.store.projections import sandboxes, writes
from sandlot_shared.store.state import workers
from tests.bus.conftest import SimulatedWorker, until


async def test_a_resize_keeps_to_the_quota_and_moves_when_its_worker_is_full(region, store, bus):
    async def used():
        return {each.id: each.memory_used_mib for each in await workers.list_workers(store)}

    async def has_joined():
        return any(each.status.memory_mib == 1536 for each in await workers.list_workers(store))

    async with region() as running:
        running.worker.status = replace(running.worker.status, memory_mib=1536)
        await until(has_joined)
        client = AsyncClient(str(running.api.base_url), running.api.headers["X-API-Key"])
        async with client:
            boxes = [await AsyncSandbox.create(client=client, queue_timeout_s=1) for _ in range(2)]
            # There is room for one of the two.
            both = (each.resize(memory_mib=1024, restart=True) for each in boxes)
            results = await asyncio.gather(*both, return_exceptions=True)
            (failure,) = (each for each in results if isinstance(each, OperationFailedError))
            assert failure.code == "no_capacity" and await used() == {"w": 1536}
            small = boxes[results.index(failure)]
            assert ((info := await small.info()).state, info.memory_mib) == ("running", 512)

            other = SimulatedWorker(bus, store.database_id, 10, "other")
            serving = asyncio.create_task(other.run())
            try:
                await until(lambda: asyncio.sleep(0, other.reply))
                await quotas.put(store, running.tenant_id, Quota(sandboxes=2, memory_mib=2047))
                with pytest.raises(OperationFailedError, match="quota is 2047 MiB"):
                    await small.resize(memory_mib=1024, restart=True)

                await quotas.put(store, running.tenant_id, Quota(sandboxes=2, memory_mib=2048))
                await small.resize(memory_mib=1024, restart=True)
            finally:
                serving.cancel()
            assert (await sandboxes.load(store, small.id)).worker_id == "other"
            await writes.rebuild(store)
            assert await used() == {"w": 1024, "other": 1024}
