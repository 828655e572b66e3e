"""Wakes the requests that wait for an event."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from nats.aio.msg import Msg

from sandlot_shared.bus.connection import Bus
from sandlot_shared.events import OperationEnded, Recorded, SandboxFailed, SandboxUnplaced

_decoder = msgspec.json.Decoder(Recorded)


def loss_of(sandbox_id: str) -> str:
    """The topic for the loss of its worker."""
    return f"{sandbox_id} lost"


class Notice(asyncio.Event):
    cause: Recorded | None = None
    """For an operation, the event that ended it, unless that may have been missed."""


class Notices:
    """A notice means "look again": the store has the facts, so none can be missed.

    A topic is the id of a tenant or a sandbox, for any of its events, or of an operation, for
    its end. Watch before reading, or an event in between goes unnoticed.
    """

    def __init__(self) -> None:
        self._watchers: defaultdict[str, set[Notice]] = defaultdict(set)

    async def listen(self, bus: Bus) -> None:
        bus.on_gap.append(self._wake_all)
        await bus.client.subscribe(bus.subjects.stored_event(), cb=self._on_event)

    @contextmanager
    def watch(self, topic: str) -> Iterator[Notice]:
        noticed = Notice()
        self._watchers[topic].add(noticed)
        try:
            yield noticed
        finally:
            self._watchers[topic].discard(noticed)
            if not self._watchers[topic]:
                del self._watchers[topic]

    async def _on_event(self, message: Msg) -> None:
        recorded = _decoder.decode(message.data)
        if not recorded.position:
            return  # A request's early copy: no reader of the history would find it yet.
        self._wake(recorded.tenant_id)
        self._wake(recorded.stream_id)
        if isinstance(recorded.event, OperationEnded):
            self._wake(recorded.event.operation_id, recorded)
        elif isinstance(recorded.event, SandboxFailed | SandboxUnplaced):
            self._wake(loss_of(recorded.stream_id))

    def _wake_all(self) -> None:
        for topic in self._watchers:
            self._wake(topic)

    def _wake(self, topic: str, cause: Recorded | None = None) -> None:
        for noticed in self._watchers.get(topic, ()):
            noticed.cause = cause
            noticed.set()
