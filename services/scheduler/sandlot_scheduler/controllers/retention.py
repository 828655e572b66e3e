"""Meters the history, and then removes what has outlived its retention."""

from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.config import tenants
from sandlot_shared.store.log import activity, imported, retention
from sandlot_shared.store.projections import metering
from sandlot_shared.store.state.record import trimming

# A usage report has at most this much history to meter by itself.
_LONGEST_PERIOD_S = 300.0


class Retention:
    def __init__(self, settings: SchedulerSettings, store: Store) -> None:
        self._store = store
        self._activity_s = settings.activity_retention_s
        self._history_s = settings.history_retention_s
        period_s = min(self._activity_s, self._history_s or _LONGEST_PERIOD_S, _LONGEST_PERIOD_S)
        self.task = PeriodicTask("retention", self._sweep, max(period_s, 1))

    async def _sweep(self) -> None:
        for tenant in await tenants.list_tenants(self._store):
            with error_boundary(tenant.id):
                await metering.catch_up(self._store, tenant.id)
        await trimming.drop_expired(self._store, self._activity_s)
        await activity.forget_old(self._store, self._activity_s)
        await imported.forget_old(self._store, self._activity_s)
        if self._history_s:
            await retention.remove_old(self._store, self._history_s)
