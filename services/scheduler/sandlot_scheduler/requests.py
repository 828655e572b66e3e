"""Takes up each operation when the event of its request comes out of JetStream."""

import asyncio
from functools import partial

from sandlot_scheduler.dispatch import Dispatcher
from sandlot_scheduler.foresight import Foresight
from sandlot_scheduler.placing import Placer
from sandlot_shared.events import OperationRequested, Recorded
from sandlot_shared.store import Store, sandboxes

_REMEMBER_S = 1.0


class Requests:
    def __init__(self, store: Store, dispatcher: Dispatcher, placer: Placer) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._placer = placer
        self._view = Foresight(placer.look_ahead)
        self._sandbox = Foresight(partial(sandboxes.load, store))
        self._taken_early: set[str] = set()

    def expect(self, request: Recorded) -> None:
        is_create = isinstance(request.event, OperationRequested) and request.event.kind == "create"
        (self._view if is_create else self._sandbox).begin(request.stream_id)

    async def take_up(self, _subject: str, recorded: Recorded) -> None:
        """Passes over an event whose early copy it has handled. That saves work and no more."""
        if recorded.id in self._taken_early:
            return
        await self._take_up(recorded)
        if not recorded.position:
            self._taken_early.add(recorded.id)
            loop = asyncio.get_running_loop()
            loop.call_later(_REMEMBER_S, self._taken_early.discard, recorded.id)

    async def _take_up(self, recorded: Recorded) -> None:
        """The event only says where to look: the order comes from the sandbox's state."""
        assert isinstance(recorded.event, OperationRequested)
        sandbox_id = recorded.stream_id
        if recorded.event.kind == "create":
            view = await self._view.take(sandbox_id)
            if not (view and await self._placer.place_if_alone(sandbox_id, view)):
                self._dispatcher.on_room()
            return
        sandbox = await self._sandbox.take(sandbox_id)
        if sandbox is None or sandbox.version < recorded.version:
            sandbox = await sandboxes.load(self._store, sandbox_id)
        self._dispatcher.hand_on(sandbox)
        started = sandbox.active and sandbox.active.id == recorded.event.operation_id
        # A delete can succeed at once, and still leave the worker something to clear.
        if started or recorded.event.kind == "delete":
            await self._dispatcher.send_order(sandbox)
