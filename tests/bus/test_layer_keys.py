"""Which keys a worker gets, and what follows when a worker of an earlier release stores a layer."""

import msgspec
import pytest
from msgspec.structs import replace
from nacl.exceptions import CryptoError

from sandlot_shared.protocol.transfers import CHUNK_SECRET, Encrypt, Encrypted, Transfer
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import data_keys
from sandlot_shared.store.state import clear_layers, workers
from tests.bus.conftest import until


async def do(running, path):
    operation = (await running.api.post(f"/v1/sandboxes{path}?wait=100", json={})).json()
    assert operation["state"] == "succeeded", operation
    return operation["sandbox_id"]


def orders(running, kind):
    return [each for each in running.worker.snapshotter_orders if isinstance(each, kind)]


def opened(running, order, worker_id="w"):
    worker_key = keys.worker_key(running.key, worker_id)
    return keys.open_keys(worker_key, keys.layers_context(order.tenant_id), order.sealed_keys)


async def test_an_order_holds_the_keys_of_its_own_layers_for_its_worker_alone(region, store):
    async with region() as running:
        box = await do(running, "")
        for _ in range(3):
            await do(running, f"/{box}/snapshots")
        stores = {each.layer_id: each for each in orders(running, Transfer)}
        _, parent, last = stores.values()
        data_key = await data_keys.ensure(store, running.key, running.tenant_id)
        expected = {e.layer_id: keys.layer_key(data_key, e.layer_id) for e in (parent, last)}
        assert opened(running, last) == expected
        with pytest.raises(CryptoError):
            opened(running, last, "another")
        assert expected[last.layer_id].hex().encode() not in msgspec.json.encode(last)
        assert (last.may_be_clear, await clear_layers.count(store)) == ((), 0)


async def test_an_old_workers_layer_is_read_in_clear_only_until_it_is_encrypted(region, store, bus):
    async def asked():
        return orders(running, Encrypt)

    async def nothing_is_left():
        return not await clear_layers.count(store)

    async with region() as running:
        worker = running.worker
        worker.status = replace(worker.status, encrypts_layers=False)
        await until(lambda: workers.unable_to_encrypt(store))
        box = await do(running, "")
        snapshot = (await running.api.post(f"/v1/sandboxes/{box}/snapshots?wait=100")).json()
        (layer_id,) = {each.layer_id for each in orders(running, Transfer)}

        async def fetch():
            worker.has_cold_cache = True
            body = {"snapshot_id": snapshot["result"]["snapshot_id"]}
            made = (await running.api.post("/v1/sandboxes?wait=100", json=body)).json()
            return next(e for e in orders(running, Transfer) if e.operation_id == made["id"])

        assert (await fetch()).may_be_clear == (layer_id,)
        assert not await asked()

        worker.status = replace(worker.status, encrypts_layers=True)
        order, *_ = await until(asked)
        assert order.layers == order.clear == order.in_use == [layer_id]
        assert opened(running, order).keys() == {layer_id, CHUNK_SECRET}
        report = Encrypted(family=order.family, encrypted=[layer_id], cleaned=[layer_id])
        await bus.store(bus.subjects.transfer_reports("w"), report)
        await until(nothing_is_left)
        # As a late duplicate of the old worker's report would.
        await clear_layers.add(store, layer_id)
        assert (await fetch()).may_be_clear == ()
