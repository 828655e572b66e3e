"""The controller of snapshots, which expires them and copies them from other regions."""

import random
from datetime import UTC, datetime

from sandlot_scheduler.controllers.base import Controller
from sandlot_shared.domain.commands import Tick
from sandlot_shared.domain.copies import transfer_for
from sandlot_shared.domain.snapshot.commands import StartCopy
from sandlot_shared.domain.snapshot.state import SnapshotState
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store import Store
from sandlot_shared.store.projections import snapshots
from sandlot_shared.store.state import workers


class SnapshotController(Controller[SnapshotState]):
    aggregate = snapshots.SNAPSHOTS

    async def _due(self, state: SnapshotState, now: datetime) -> list[object]:
        if state.waiting:
            return [StartCopy(await any_snapshotter(self._store))]
        tick = Tick(new_id(Kind.OPERATION, self._store.region))
        return [tick, *await self._deadlines.due(state, now)]

    async def _act(self, before: SnapshotState, after: SnapshotState, resend: bool) -> None:
        transfers = transfer_for(before), transfer_for(after)
        await self._send_transfer(after.worker_id, *transfers, resend)

    async def _find_due(self, now: datetime) -> list[SnapshotState]:
        return await snapshots.due(self._store, now)

    async def _find_in_transfer(self) -> list[SnapshotState]:
        return [each for each in await self._find_due(datetime.now(UTC)) if each.active]


async def any_snapshotter(store: Store) -> str | None:
    """A copy takes no slot, so any live worker will do. One that is leaving comes last."""
    live = [each for each in await workers.list_workers(store) if each.live]
    fit = [each for each in live if not (each.draining or each.status.store_error)]
    return random.choice(fit or live).id if live else None
