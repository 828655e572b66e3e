"""Takes each erasure of a tenant one step further. Any scheduler can go on from the record."""

import random
from datetime import timedelta

from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_scheduler.controllers.router import Controllers
from sandlot_scheduler.delivery.topology import MAX_AGE_S
from sandlot_shared.bus.connection import Bus
from sandlot_shared.domain.commands import Cancel
from sandlot_shared.domain.events import DeleteOptions
from sandlot_shared.domain.sandbox.commands import Request
from sandlot_shared.protocol.transfers import Erase, Erased
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.projections import operations, sandboxes
from sandlot_shared.store.state import erasures, workers

_AT_ONCE = 200


class Eraser:
    def __init__(
        self, settings: SchedulerSettings, store: Store, bus: Bus, controllers: Controllers
    ) -> None:
        self._store = store
        self._bus = bus
        self._controllers = controllers
        # Until then, a snapshotter that was away can still carry out an old order to store.
        self._recheck_after = timedelta(seconds=MAX_AGE_S + settings.transfer_timeout_s)

    async def sweep(self) -> None:
        store = self._store
        for tenant_id in await erasures.stopping(store):
            with error_boundary(tenant_id):
                await self._stop(tenant_id)
                crash_point("scheduler.erasure.stopped")
                if await erasures.purge(store, tenant_id):
                    crash_point("scheduler.erasure.purged")
        for tenant_id in await erasures.claim_due(store):
            await self._order_deletion(tenant_id)

    async def record(self, report: Erased) -> None:
        await erasures.record_erased(self._store, report, self._recheck_after)

    async def _stop(self, tenant_id: str) -> None:
        """A delete ends also without its worker. A copy that has begun runs to its end."""
        store, step = self._store, self._controllers.step
        unfinished = await operations.search(
            store, tenant_id, limit=_AT_ONCE, kinds=("build", "copy"), states=("queued", "running")
        )
        for _, operation in unfinished:
            if operation.kind == "build" or operation.state == "queued":
                with error_boundary(operation.target_id):
                    await step(operation.target_id, Cancel(operation.id))
        last = None
        while page := await sandboxes.search(store, tenant_id, limit=_AT_ONCE, before=last):
            for sandbox in page:
                if not sandbox.ending:
                    with error_boundary(sandbox.id):
                        delete_id = new_id(Kind.OPERATION, store.region)
                        options = DeleteOptions(commit=False)
                        await step(sandbox.id, Request("delete", delete_id, None, options))
            last = page[-1].created_at, page[-1].id

    async def _order_deletion(self, tenant_id: str) -> None:
        live = [each for each in await workers.list_workers(self._store) if each.live]
        if not live:
            await self.record(Erased(tenant_id, "no worker is live, so no snapshotter can do it"))
            return
        chosen = random.choice([each for each in live if not each.status.store_error] or live)
        order = Erase(tenant_id, self._store.database_id)
        await self._bus.post(self._bus.subjects.transfers(chosen.id), order)
