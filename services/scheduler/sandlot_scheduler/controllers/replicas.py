"""The controller of replicas, which has their layers copied from the region that owns them."""

from datetime import datetime

from sandlot_scheduler.controllers.base import Controller
from sandlot_scheduler.controllers.snapshots import any_snapshotter
from sandlot_shared.domain.copies import transfer_for
from sandlot_shared.domain.replica.state import Replica
from sandlot_shared.domain.snapshot.commands import StartCopy
from sandlot_shared.store.projections import replicas


class ReplicaController(Controller[Replica]):
    aggregate = replicas.REPLICAS

    async def _due(self, state: Replica, now: datetime) -> list[object]:
        if state.waiting:
            return [StartCopy(await any_snapshotter(self._store))]
        return await self._deadlines.due(state, now)

    async def _act(self, before: Replica, after: Replica, resend: bool) -> None:
        transfer = transfer_for(after, after.copy)
        if (
            after.worker_id
            and transfer
            and (resend or transfer != transfer_for(before, before.copy))
        ):
            await self._orders.send_transfer(after.worker_id, transfer)

    async def _find_due(self, now: datetime) -> list[Replica]:
        return await replicas.copying(self._store)

    async def _find_in_transfer(self) -> list[Replica]:
        return [each for each in await replicas.copying(self._store) if each.active]
