"""Has snapshotters encrypt the layers that an earlier release stored in clear."""

from datetime import UTC, datetime, timedelta

from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_scheduler.controllers.layer_keys import LayerKeys
from sandlot_shared.bus.connection import Bus
from sandlot_shared.protocol.transfers import CHUNK_SECRET, Encrypt
from sandlot_shared.store import Store
from sandlot_shared.store.state import clear_layers, workers

# Far more than the clocks of a region differ.
_ORDER_LIFETIME = timedelta(minutes=5)


class Encryptor:
    def __init__(self, store: Store, bus: Bus, layer_keys: LayerKeys) -> None:
        self._store = store
        self._bus = bus
        self._layer_keys = layer_keys

    async def sweep(self) -> None:
        if not await clear_layers.count(self._store):
            return
        # An older snapshotter could not read the result, and its uploads inherit clear chunks.
        if await workers.unable_to_encrypt(self._store):
            return
        fleet = await workers.list_workers(self._store)
        fit = [each.id for each in fleet if each.live and not each.status.store_error]
        for family in await clear_layers.assign(self._store, fit):
            with error_boundary(family.family):
                await self._send(family)

    async def _send(self, family: clear_layers.Family) -> None:
        # No layer's id has a colon, so the secret is no layer's key.
        secret = f"{CHUNK_SECRET}:{family.family}"
        needed = await self._layer_keys.derive(family.tenant_id, [*family.clear, secret])
        needed[CHUNK_SECRET] = needed.pop(secret)
        order = Encrypt(
            tenant_id=family.tenant_id,
            family=family.family,
            layers=family.layers,
            clear=family.clear,
            in_use=family.in_use,
            sealed_keys=self._layer_keys.seal(family.worker_id, family.tenant_id, needed),
            database_id=self._store.database_id,
            expires_at=datetime.now(UTC) + _ORDER_LIFETIME,
        )
        await self._bus.store_in_parts(self._bus.subjects.transfers(family.worker_id), order)
