"""Gives each order to a snapshotter the keys of its own layers, which only that worker can open."""

from collections.abc import Iterable

from msgspec.structs import replace

from sandlot_shared.protocol.transfers import Transfer
from sandlot_shared.runtime import keys
from sandlot_shared.store import Store
from sandlot_shared.store.config import data_keys
from sandlot_shared.store.state import clear_layers, variables


class LayerKeys:
    def __init__(self, store: Store, encryption_key: bytes) -> None:
        self._store = store
        self._encryption_key = encryption_key

    async def add_to(self, transfer: Transfer, worker_id: str) -> Transfer:
        layer_ids = [each for each in (transfer.layer_id, transfer.parent_id) if each]
        needed = await self.derive(transfer.tenant_id, layer_ids)
        may_be_clear: tuple[str, ...] = ()
        if foreign := transfer.foreign:
            offered = await variables.load_env(
                self._store, self._encryption_key, transfer.operation_id
            )
            of_volume = offered.get(foreign.layer.id)
            if key := of_volume or offered.get("key"):
                needed[foreign.layer.id] = bytes.fromhex(key)
            # A region that runs an earlier release offers no key.
            if not key or ("may_be_clear" in offered and not of_volume):
                may_be_clear = (foreign.layer.id,)
        elif read := transfer.layer_id if transfer.direction == "fetch" else transfer.parent_id:
            may_be_clear = await clear_layers.among(self._store, [read])
        sealed = self.seal(worker_id, transfer.tenant_id, needed)
        return replace(transfer, sealed_keys=sealed, may_be_clear=may_be_clear)

    async def derive(self, tenant_id: str, layer_ids: Iterable[str]) -> dict[str, bytes]:
        data_key = await data_keys.ensure(self._store, self._encryption_key, tenant_id)
        return {each: keys.layer_key(data_key, each) for each in layer_ids}

    def seal(self, worker_id: str, tenant_id: str, layer_keys: dict[str, bytes]) -> bytes:
        worker_key = keys.worker_key(self._encryption_key, worker_id)
        return keys.seal_keys(worker_key, keys.layers_context(tenant_id), layer_keys)
