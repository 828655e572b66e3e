"""Takes up each operation when the event of its request comes out of JetStream."""

import asyncio
from collections.abc import Callable

from sandlot_scheduler.dispatch import Dispatcher
from sandlot_scheduler.foresight import Foresight
from sandlot_scheduler.placing import Placer
from sandlot_shared.appended import Awaited
from sandlot_shared.events import OperationRequested, Recorded
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.store import Store, sandboxes

_REMEMBER_S = 1.0


class Requests:
    def __init__(self, store: Store, dispatcher: Dispatcher, placer: Placer) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._placer = placer
        self._view = Foresight(placer.look_ahead)
        # Both by the event's id.
        self._expected: dict[str, Sandbox] = {}
        self._taken_early: set[str] = set()

    def expect(self, awaited: Awaited) -> None:
        request = awaited.request
        assert isinstance(request.event, OperationRequested)
        if request.event.kind == "create":
            self._view.begin(request.stream_id)
        elif awaited.sandbox:
            self._expected[request.id] = awaited.sandbox
            _later(self._expected.pop, request.id, None)

    async def take_up(self, _subject: str, recorded: Recorded) -> None:
        """After its early copy, an event would only repeat an order."""
        if recorded.id not in self._taken_early:
            await self._take_up(recorded)
            if not recorded.position:
                self._taken_early.add(recorded.id)
                _later(self._taken_early.discard, recorded.id)

    async def _take_up(self, recorded: Recorded) -> None:
        """The event only says where to look: the order comes from the sandbox's state."""
        assert isinstance(recorded.event, OperationRequested)
        sandbox_id = recorded.stream_id
        if recorded.event.kind == "create":
            view = await self._view.take(sandbox_id)
            if not (view and await self._placer.place_if_alone(sandbox_id, view)):
                self._dispatcher.on_room()
            return
        sandbox = self._expected.pop(recorded.id, None) or await sandboxes.load(
            self._store, sandbox_id
        )
        self._dispatcher.hand_on(sandbox)
        started = sandbox.active and sandbox.active.id == recorded.event.operation_id
        # A delete can succeed at once, and still leave the worker something to clear.
        if started or recorded.event.kind == "delete":
            await self._dispatcher.send_order(sandbox)


def _later(forget: Callable[..., object], *arguments: object) -> None:
    asyncio.get_running_loop().call_later(_REMEMBER_S, forget, *arguments)
