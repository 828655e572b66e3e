"""Publishes committed events to JetStream.

The committer and the relay both send an event under its id, so JetStream stores it once.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import msgspec
import nats.errors
from msgspec.structs import replace
from nats.js.api import Header

from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.sizes import MAX_EVENT_BYTES
from sandlot_shared.domain.events import OpaqueEvent, Recorded
from sandlot_shared.protocol.subscriptions import TYPES

# Once 2 MiB wait in the client's buffer, its `publish` blocks until the server reads them.
_MAX_BUFFERED_BYTES = 1024 * 1024


class EventPublisher:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def publish(self, recorded: Sequence[Recorded]) -> None:
        """For the committer: asks for no receipt, and leaves to the relay what it cannot send."""
        client = self._bus.client
        for each in recorded:
            if not client.is_connected or client.pending_data_size > _MAX_BUFFERED_BYTES:
                return
            with suppress(nats.errors.Error):
                await client.publish(self._subject(each), _payload(each), headers=_headers(each))
        # The client writes in a task of its own, which would otherwise wait for the caller's work.
        await asyncio.sleep(0)

    async def publish_confirmed(self, recorded: Recorded) -> None:
        """For the relay: returns once JetStream has the event."""
        await self._bus.jetstream.publish(
            self._subject(recorded), _payload(recorded), headers=_headers(recorded)
        )

    def _subject(self, recorded: Recorded) -> str:
        """An unknown type may not be a valid subject."""
        event_type = recorded.event.type
        return self._bus.subjects.event(event_type if event_type in TYPES else "unknown")


def _headers(recorded: Recorded) -> dict[str, str]:
    return {Header.MSG_ID.value: recorded.id}


def _payload(recorded: Recorded) -> bytes:
    """An event that is too large goes without its data."""
    if len(payload := msgspec.json.encode(recorded)) <= MAX_EVENT_BYTES:
        return payload
    stand_in = OpaqueEvent(recorded.event.type, operation_id=recorded.event.operation_id)
    return msgspec.json.encode(replace(recorded, event=stand_in))
