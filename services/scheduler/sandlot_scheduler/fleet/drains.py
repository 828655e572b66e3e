"""Empties the workers that are being drained."""

import time

from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_scheduler.controllers.router import Controllers
from sandlot_shared.domain.placement import Worker
from sandlot_shared.domain.sandbox import Sandbox, commands, drain
from sandlot_shared.store import Store
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.state import workers

_MOVES_AT_ONCE = 4
_MOVE_AGAIN_AFTER_S = 30.0


class Drainer:
    def __init__(self, store: Store, controllers: Controllers) -> None:
        self._store = store
        self._controllers = controllers
        self._tried_at: dict[tuple[str, int, int], float] = {}

    async def advance(self) -> None:
        now = time.monotonic()
        self._tried_at = {
            k: at for k, at in self._tried_at.items() if now < at + _MOVE_AGAIN_AFTER_S
        }
        if not (drained := await workers.list_draining(self._store)):
            return
        fleet = {each.id: each for each in await workers.list_workers(self._store)}
        held = {each: await sandboxes.reserved_on(self._store, each) for each in drained}
        for sandbox in (each for some in held.values() for each in some):
            _count_arrival(fleet, sandbox, drain.heading_for(sandbox))
        for source in (each for each in list(fleet.values()) if each.id in held):
            if source.status.draining:
                await self._move_all(source, held[source.id])
            else:
                await self._move_some(source, held[source.id], fleet)

    async def _move_all(self, source: Worker, held: list[Sandbox]) -> None:
        """A host that asks for its own drain may have only minutes left, so nothing is copied
        ahead, and no sandbox waits for another.
        """
        for sandbox in held:
            if sandbox.precopying or self._is_ready(sandbox):
                await self._move(sandbox, commands.Move(source.id))

    async def _move_some(
        self, source: Worker, held: list[Sandbox], fleet: dict[str, Worker]
    ) -> None:
        """A few at a time, so that each is soon copied, and changes little meanwhile."""
        moving = sum(any(op.options.reason == "drain" for op in e.operations) for e in held)
        for sandbox in list(filter(self._is_ready, held))[: max(_MOVES_AT_ONCE - moving, 0)]:
            destination = drain.destination_for(sandbox, source, list(fleet.values()))
            _count_arrival(fleet, sandbox, destination)
            await self._move(sandbox, commands.Move(source.id, destination))

    def _is_ready(self, sandbox: Sandbox) -> bool:
        return not sandbox.operations and _attempt(sandbox) not in self._tried_at

    async def _move(self, sandbox: Sandbox, command: commands.Move) -> None:
        self._tried_at[_attempt(sandbox)] = time.monotonic()
        with error_boundary(sandbox.id):
            await self._controllers.sandboxes.step(sandbox, command)


def _attempt(sandbox: Sandbox) -> tuple[str, int, int]:
    """A pre-copy changes this, so only a move without one waits before it is tried again."""
    return sandbox.id, sandbox.epoch, sandbox.precopies


def _count_arrival(fleet: dict[str, Worker], sandbox: Sandbox, destination: str | None) -> None:
    """A pre-copy reserves nothing, so without this all would choose the same worker."""
    if destination in fleet:
        fleet[destination] = drain.after_arrival(fleet[destination], sandbox)
