"""Stores the workers' reports of commands, and keeps each tenant's record within its limit."""

from collections import Counter

import msgspec
import structlog
from nacl.exceptions import CryptoError

from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.state.record import trimming, writing

log = structlog.get_logger()

# Measuring reads all of a tenant's rows. So it is done at once only after a tenant has added this
# share of its limit, and otherwise once in a period.
_MEASURE_AFTER_SHARE = trimming.SANDBOX_SHARE / 4
_PERIOD_S = 300


class RecordKeeper:
    def __init__(self, settings: SchedulerSettings, store: Store, region_key: bytes) -> None:
        self._store = store
        self._region_key = region_key
        self._limit_bytes = settings.record_limit_mib * 2**20
        self._added_bytes = Counter[str]()
        self.task = PeriodicTask("record limits", self._trim_all, _PERIOD_S)

    async def receive(self, worker_id: str, sealed: list[bytes]) -> None:
        try:
            sizes = await writing.store_reports(self._store, self._region_key, worker_id, sealed)
        except (CryptoError, ValueError, msgspec.DecodeError) as error:
            # It would fail at every delivery.
            log.error(
                "dropped reports of commands", worker_id=worker_id, error=type(error).__name__
            )
            return
        self._added_bytes.update(sizes)
        for tenant_id in sizes:
            if self._added_bytes[tenant_id] > self._limit_bytes * _MEASURE_AFTER_SHARE:
                await self._trim(tenant_id)

    async def _trim_all(self) -> None:
        for tenant_id in list(self._added_bytes):
            with error_boundary(tenant_id):
                await self._trim(tenant_id)

    async def _trim(self, tenant_id: str) -> None:
        del self._added_bytes[tenant_id]
        await trimming.drop_excess(self._store, tenant_id, self._limit_bytes)
