"""Takes messages from a JetStream consumer, with one pull that stays open for several.

The client library's `fetch` pulls again for each message, or holds one back to fill a batch.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec
import nats.errors
import structlog
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import Header, StatusCode

log = structlog.get_logger()

_PULL_EXPIRES_S = 2.0
DEFAULT_IN_FLIGHT = 32


class Puller:
    """`take` gets each message, and its owner calls `done` once for each."""

    def __init__(
        self,
        client: Client,
        stream: str,
        consumer: str,
        take: Callable[[Msg], object],
        max_in_flight: int = DEFAULT_IN_FLIGHT,
    ) -> None:
        self._max_in_flight = max_in_flight
        # This also bounds how many messages a frozen process withholds until their redelivery.
        self._per_pull = max_in_flight // 4
        expires_ns = int(_PULL_EXPIRES_S * 10**9)
        self._request = msgspec.json.encode({"batch": self._per_pull, "expires": expires_ns})
        self._client = client
        self._stream = stream
        self._subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"
        self._take = take
        self._remaining = 0
        self._in_flight = 0
        self._exhausted = asyncio.Event()
        self._has_room = asyncio.Event()

    def done(self) -> None:
        self._in_flight -= 1
        self._has_room.set()

    def restart_pull(self) -> None:
        """A restarted server has forgotten the open pull."""
        self._exhausted.set()

    async def run(self) -> None:
        inbox = self._client.new_inbox()
        subscription = await self._client.subscribe(inbox, cb=self._on_message)
        try:
            while True:
                while self._in_flight + self._per_pull > self._max_in_flight:
                    self._has_room.clear()
                    await self._has_room.wait()
                await self._pull(inbox)
        finally:
            with suppress(nats.errors.Error):
                await subscription.unsubscribe()

    async def _pull(self, inbox: str) -> None:
        """Open one pull, and return once it is exhausted or has expired."""
        self._remaining = self._per_pull
        self._exhausted.clear()
        # While it is disconnected, the client would buffer the pulls and later open all at once.
        if self._client.is_connected:
            await self._client.publish(self._subject, self._request, reply=inbox)
        with suppress(TimeoutError):
            async with asyncio.timeout(_PULL_EXPIRES_S):
                await self._exhausted.wait()

    async def _on_message(self, message: Msg) -> None:
        if not message.reply:
            status = (message.headers or {}).get(Header.STATUS)
            if status != StatusCode.REQUEST_TIMEOUT:
                log.warning("a pull was refused", stream=self._stream, status=message.headers)
            return
        self._in_flight += 1
        self._take(message)
        self._remaining -= 1
        if self._remaining == 0:
            self._exhausted.set()
