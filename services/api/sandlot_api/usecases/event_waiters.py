"""Wakes the requests that wait for an event."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from nats.aio.msg import Msg

from sandlot_shared.bus.connection import Bus
from sandlot_shared.domain.events import (
    OpaqueEvent,
    OperationEnded,
    Recorded,
    SandboxFailed,
    SandboxUnplaced,
)

_decoder = msgspec.json.Decoder(Recorded)


def loss_of(sandbox_id: str) -> str:
    """The topic that is woken when the sandbox loses its VM or its worker."""
    return f"{sandbox_id} lost"


class EventWaiter(asyncio.Event):
    cause: Recorded | None = None
    """The event that ended the watched operation. If None, read the operation from the store."""


class EventWaiters:
    """Listens to the events that JetStream stores. A wake-up only means "read the store again".

    A topic is the id of a tenant or of a resource, woken by each of its events, or the id of an
    operation, woken by its end. Start watching before the first read, or an event in between is
    missed. After a reconnect every waiter is woken, since messages may have been lost.
    """

    def __init__(self) -> None:
        self._watchers: defaultdict[str, set[EventWaiter]] = defaultdict(set)

    async def listen(self, bus: Bus) -> None:
        bus.on_gap.append(self._wake_all)
        await bus.client.subscribe(bus.subjects.stored_event(), cb=self._on_event)

    @contextmanager
    def watch(self, topic: str) -> Iterator[EventWaiter]:
        waiter = EventWaiter()
        self._watchers[topic].add(waiter)
        try:
            yield waiter
        finally:
            self._watchers[topic].discard(waiter)
            if not self._watchers[topic]:
                del self._watchers[topic]

    async def _on_event(self, message: Msg) -> None:
        recorded = _decoder.decode(message.data)
        for topic in {recorded.tenant_id, recorded.stream_id, recorded.subject}:
            self._wake(topic)
        if isinstance(recorded.event, OperationEnded):
            self._wake(recorded.event.operation_id, recorded)
        elif isinstance(recorded.event, SandboxFailed | SandboxUnplaced):
            self._wake(loss_of(recorded.stream_id))
        elif isinstance(recorded.event, OpaqueEvent) and recorded.event.operation_id:
            self._wake(recorded.event.operation_id)  # It may be the end, so read the store.

    def _wake_all(self) -> None:
        for topic in self._watchers:
            self._wake(topic)

    def _wake(self, topic: str, cause: Recorded | None = None) -> None:
        for waiter in self._watchers.get(topic, ()):
            waiter.cause = cause
            waiter.set()
