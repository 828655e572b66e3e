"""The time limits of operations."""

import time
from datetime import datetime, timedelta

from sandlot_shared.bus.connection import Bus
from sandlot_shared.domain.commands import Expire
from sandlot_shared.domain.decider import Resource
from sandlot_shared.domain.sandbox.timers import DELETE_TIMEOUT_S
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.state import progress

# After an outage of ours, the reports that have piled up get this long to be recorded first.
_CATCH_UP_S = 5.0
# A snapshotter at work reports progress every second.
_SILENCE_S = 45.0


class Deadlines:
    def __init__(self, settings: SchedulerSettings, store: Store, bus: Bus) -> None:
        self._store = store
        self._limits = Expire(settings.operation_timeout_s, settings.transfer_timeout_s)
        limits_s = settings.operation_timeout_s, settings.transfer_timeout_s, DELETE_TIMEOUT_S
        self.shortest = timedelta(seconds=min(limits_s))
        """No operation is overdue before it has spent this long in one stage."""
        self.allow_catching_up()
        bus.on_gap.append(self.allow_catching_up)

    def allow_catching_up(self) -> None:
        self._quiet_until = time.monotonic() + _CATCH_UP_S

    async def due(self, state: Resource, now: datetime) -> list[object]:
        """The command that ends the active operation, if that may be overdue."""
        active, limits = state.active, self._limits
        if not (active and active.started_at and active.started_at + self.shortest <= now):
            return []
        if time.monotonic() < self._quiet_until:
            return []
        silence = timedelta(seconds=_SILENCE_S)
        if active.stage in ("store", "fetch", "region") and not await progress.updated_within(
            self._store, active.id, silence
        ):
            # A suspend holds every call, so a snapshotter that has gone silent is not waited out.
            limits = Expire(limits.timeout_s, min(limits.transfer_timeout_s, _SILENCE_S))
        return [limits]
