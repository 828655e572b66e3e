"""Ends operations that take too long, and fires the timers of sandboxes and snapshots."""

import time
from datetime import UTC, datetime, timedelta

from sandlot_scheduler.dispatch import Dispatcher
from sandlot_scheduler.isolation import isolated
from sandlot_shared.bus.connection import Bus
from sandlot_shared.ids import Kind, new_id
from sandlot_shared.lifecycle import Sandbox, commands
from sandlot_shared.lifecycle.timers import DELETE_TIMEOUT_S
from sandlot_shared.settings import SchedulerSettings
from sandlot_shared.store import Store, progress, sandboxes

# Time for the reports that piled up during an outage of ours to be recorded first.
_GRACE_S = 5.0
# A snapshotter at work reports progress every second.
_SILENCE_S = 45.0


class Deadlines:
    def __init__(
        self, settings: SchedulerSettings, store: Store, bus: Bus, dispatcher: Dispatcher
    ) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._expire = commands.Expire(settings.operation_timeout_s, settings.transfer_timeout_s)
        self._allow_catching_up()
        bus.on_gap.append(self._allow_catching_up)

    async def fire_timers(self) -> None:
        for sandbox in await sandboxes.due(self._store, datetime.now(UTC)):
            tick = commands.Tick(new_id(Kind.OPERATION, self._store.region))
            with isolated(sandbox):
                await self._dispatcher.apply(sandbox, tick)

    async def expire(self) -> None:
        if time.monotonic() < self._quiet_until:
            return
        limits_s = self._expire.timeout_s, self._expire.transfer_timeout_s, DELETE_TIMEOUT_S
        shortest = timedelta(seconds=min(limits_s))
        try:
            overdue = await sandboxes.active_since(self._store, datetime.now(UTC) - shortest)
        except Exception:
            self._allow_catching_up()
            raise
        for sandbox in overdue:
            with isolated(sandbox):
                await self._dispatcher.apply(sandbox, await self._limits_for(sandbox))

    async def _limits_for(self, sandbox: Sandbox) -> commands.Expire:
        """A suspend holds every call, so a snapshotter that has gone silent is not waited out."""
        expire, active = self._expire, sandbox.operations[0]
        silence = timedelta(seconds=_SILENCE_S)
        if active.stage == "worker" or await progress.noted_within(self._store, active.id, silence):
            return expire
        return commands.Expire(expire.timeout_s, min(expire.transfer_timeout_s, _SILENCE_S))

    def _allow_catching_up(self) -> None:
        self._quiet_until = time.monotonic() + _GRACE_S
