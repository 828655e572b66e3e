"""A connection to NATS that outlasts the server's restarts."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from types import UnionType
from typing import Any, TypeVar

import msgspec
import nats.errors
import structlog
from nats.aio.client import Client
from nats.aio.msg import Msg

from sandlot_shared.bus.pulling import Puller
from sandlot_shared.bus.subjects import Subjects
from sandlot_shared.messages import Appended
from sandlot_shared.settings import ServiceSettings, SettingsError

log = structlog.get_logger()

T = TypeVar("T")

REPLY_TIMEOUT_S = 5.0
# An acknowledgement makes the server write, and the operation's next steps would wait for that.
_ANSWER_AFTER_S = 0.05
_LARGEST_HINT_BYTES = 64 * 1024


class Bus:
    def __init__(self, settings: ServiceSettings, client_name: str) -> None:
        self.subjects = Subjects(settings.region)
        self.client = Client()
        self.jetstream = self.client.jetstream(timeout=REPLY_TIMEOUT_S)
        self.on_gap: list[Callable[[], None]] = []
        """Called whenever messages may have been missed."""
        self._settings = settings
        self._client_name = client_name

    async def connect(self) -> None:
        """Waits for as long as the server takes to appear."""
        await self.client.connect(
            self._settings.nats_url.split(","),
            name=self._client_name,
            user_credentials=self._settings.nats_credentials_file,
            tls=tls_context(self._settings),
            inbox_prefix=self.subjects.inbox(self._client_name),
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.2,  # type: ignore[arg-type, unused-ignore]
            ping_interval=5,
            error_cb=self._on_error,
            reconnected_cb=self._on_reconnect,
        )

    async def close(self) -> None:
        with suppress(OSError, RuntimeError):  # Its last flush fails if the server went first.
            await self.client.close()

    async def store(self, subject: str, message: Any, message_id: str | None = None) -> bool:
        """Returns once JetStream has the message; false if it had one of this id already."""
        headers = {"Nats-Msg-Id": message_id} if message_id else None
        ack = await self.jetstream.publish(subject, msgspec.json.encode(message), headers=headers)
        return not ack.duplicate

    async def post(self, subject: str, message: Any) -> None:
        """Into a stream, with no receipt: for what is sent again if it was lost."""
        await self._publish_now(subject, msgspec.json.encode(message))

    async def hint(self, subject: str, message: Any) -> None:
        """For what only saves time, and so may be lost."""
        with suppress(nats.errors.Error):
            await self._publish_now(subject, msgspec.json.encode(message))

    async def announce_append(self, appended: Appended) -> None:
        payload = msgspec.json.encode(appended)
        fits = len(payload) <= _LARGEST_HINT_BYTES
        await self.hint(self.subjects.appended, msgspec.Raw(payload) if fits else Appended())

    async def consume(
        self,
        stream: str,
        consumer: str,
        kind: type[T] | UnionType,
        handle: Callable[[str, T], Awaitable[None]],
    ) -> None:
        """Hand each message of a provisioned consumer, with its subject, to `handle`, for ever.

        Handlers run side by side. A message comes again until one has returned for it.
        """
        decoder = msgspec.json.Decoder(kind)

        async def deliver(message: Msg) -> None:
            try:
                answer = await _handled(message, decoder, handle)
            finally:
                puller.done()
            await asyncio.sleep(_ANSWER_AFTER_S)
            try:
                await answer()
            except nats.errors.Error as error:
                log.warning("could not acknowledge", subject=message.subject, error=repr(error))

        async with asyncio.TaskGroup() as handlers:
            puller = Puller(
                self.client, stream, consumer, lambda each: handlers.create_task(deliver(each))
            )
            self.on_gap.append(puller.pull_anew)
            await puller.run()

    async def _publish_now(self, subject: str, payload: bytes) -> None:
        await self.client.publish(subject, payload)
        # The client writes in a task of its own, which would otherwise wait for the caller's work.
        await asyncio.sleep(0)

    async def _on_error(self, error: Exception) -> None:
        log.warning("NATS error", error=repr(error))
        if isinstance(error, nats.errors.SlowConsumerError):
            self._announce_gap()

    async def _on_reconnect(self) -> None:
        log.info("reconnected to NATS")
        self._announce_gap()

    def _announce_gap(self) -> None:
        for callback in self.on_gap:
            callback()


def tls_context(settings: ServiceSettings) -> ssl.SSLContext | None:
    """Without one, a `tls://` address is checked against the system's roots."""
    if settings.nats_ca_file is None:
        return None
    try:
        return ssl.create_default_context(cafile=settings.nats_ca_file)
    except OSError as error:
        raise SettingsError(f"SANDLOT_NATS_CA_FILE={settings.nats_ca_file}: {error}") from None


async def _handled(
    message: Msg, decoder: msgspec.json.Decoder[T], handle: Callable[[str, T], Awaitable[None]]
) -> Callable[[], Awaitable[None]]:
    """Returns the answer for JetStream."""
    try:
        body = decoder.decode(message.data)
    except msgspec.DecodeError as error:
        log.error("dropped an unreadable message", subject=message.subject, error=str(error))
        return message.term
    try:
        await handle(message.subject, body)
    except Exception:
        log.exception("handling a message failed", subject=message.subject)
        return partial(message.nak, delay=1)
    return message.ack
