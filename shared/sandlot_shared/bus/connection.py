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
from nats.js.api import Header

from sandlot_shared.bus import sizes
from sandlot_shared.bus.pulling import DEFAULT_IN_FLIGHT, Puller
from sandlot_shared.bus.subjects import Subjects
from sandlot_shared.runtime.service import abort_service
from sandlot_shared.runtime.settings import ServiceSettings, SettingsError

log = structlog.get_logger()

T = TypeVar("T")

REPLY_TIMEOUT_S = 5.0
_RECONNECT_WAIT_S = 0.2
_WATCH_EVERY_S = 1.0
# How many checks may find the client disconnected and not trying to reconnect. This is a count and
# not a time, so that a process that was frozen does not give up as soon as it thaws.
_MAX_IDLE_CHECKS = 30


class Bus:
    """Sending raises `MessageTooLarge`, rather than have the server close the connection."""

    def __init__(self, settings: ServiceSettings, client_name: str) -> None:
        self.subjects = Subjects(settings.region)
        self.client = Client()
        self.jetstream = self.client.jetstream(timeout=REPLY_TIMEOUT_S)
        self.on_gap: list[Callable[[], None]] = []
        """Called whenever messages may have been missed."""
        self._settings = settings
        self._client_name = client_name
        self._watchdog: asyncio.Task[None] | None = None
        self._idle_checks = 0

    async def connect(self) -> None:
        """Waits for as long as the server takes to appear.

        If the connection is later lost for good, the service exits.
        """
        await self.client.connect(
            self._settings.nats_url.split(","),
            name=self._client_name,
            user_credentials=self._settings.nats_credentials_file,
            tls=tls_context(self._settings),
            inbox_prefix=self.subjects.inbox(self._client_name),
            max_reconnect_attempts=-1,
            reconnect_time_wait=_RECONNECT_WAIT_S,  # type: ignore[arg-type, unused-ignore]
            ping_interval=5,
            error_cb=self._on_error,
            reconnected_cb=self._on_reconnect,
        )
        if (allowed := self.client.max_payload) < sizes.SERVER_PAYLOAD_BYTES:
            await self.close()
            raise SettingsError(
                f"the NATS server's max_payload is {allowed} bytes; "
                f"raise it to at least its default, {sizes.SERVER_PAYLOAD_BYTES}"
            )
        self._watchdog = asyncio.create_task(self._watch())

    async def close(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        with suppress(OSError, RuntimeError):  # Its last flush fails if the server went first.
            await self.client.close()

    async def store(self, subject: str, message: Any, message_id: str | None = None) -> bool:
        """Returns once JetStream has the message; false if it had one of this id already."""
        headers = {"Nats-Msg-Id": message_id} if message_id else None
        payload = sizes.checked(msgspec.json.encode(message))
        return not (await self.jetstream.publish(subject, payload, headers=headers)).duplicate

    async def store_in_parts(self, subject: str, message: Any) -> None:
        """Store a message of any size. It must have one reader, and be resent if it is lost."""
        for part in sizes.split(msgspec.json.encode(message)):
            await self.jetstream.publish(subject, part)

    async def ask(self, subject: str, question: bytes, timeout_s: float) -> bytes:
        """Send a request and return the reply of `respond`, which may come in several parts."""
        try:
            async with asyncio.timeout(timeout_s):
                # While it reconnects, the client buffers a subscription and cannot cancel it.
                while self.client.is_reconnecting:
                    await asyncio.sleep(_RECONNECT_WAIT_S)
                return await self._ask(subject, sizes.checked(question))
        except TimeoutError:
            raise nats.errors.TimeoutError from None

    async def post(self, subject: str, message: Any) -> None:
        """Publish to a stream without a receipt. The sender must resend a message that is lost."""
        await self.client.publish(subject, sizes.checked(msgspec.json.encode(message)))
        # The client writes in a task of its own, which would otherwise wait for the caller's work.
        await asyncio.sleep(0)

    async def consume(
        self,
        stream: str,
        consumer: str,
        kind: type[T] | UnionType,
        handle: Callable[[str, T], Awaitable[None]],
        max_in_flight: int = DEFAULT_IN_FLIGHT,
    ) -> None:
        """Hand each message of a provisioned consumer, with its subject, to `handle`, for ever.

        Handlers run concurrently. A message is redelivered until a handler returns without error.
        """
        decoder, assembler = msgspec.json.Decoder(kind), sizes.Assembler()

        async def deliver(message: Msg) -> None:
            try:
                answer = await _dispatch(message, assembler, decoder, handle)
            finally:
                puller.done()
            try:
                await answer()
            except nats.errors.Error as error:
                log.warning("could not acknowledge", subject=message.subject, error=repr(error))

        async with asyncio.TaskGroup() as handlers:
            puller = Puller(
                self.client,
                stream,
                consumer,
                lambda each: handlers.create_task(deliver(each)),
                max_in_flight,
            )
            self.on_gap.append(puller.restart_pull)
            await puller.run()

    async def _ask(self, subject: str, question: bytes) -> bytes:
        assembler = sizes.Assembler()
        inbox = await self.client.subscribe(self.client.new_inbox())
        try:
            await self.client.publish(subject, question, reply=inbox.subject)
            while True:
                part = await inbox.next_msg(timeout=None)
                if Header.STATUS in (part.headers or {}):
                    raise nats.errors.NoRespondersError
                if (answer := assembler.add(part.data)) is not None:
                    return answer
        finally:
            with suppress(nats.errors.Error):
                await inbox.unsubscribe()

    async def _watch(self) -> None:
        """Stop the service once the client has given up.

        The client closes on most errors from the server, and some of its own errors end its
        attempts to reconnect. It does not reliably call back in either case.
        """
        while not self.client.is_closed and self._idle_checks < _MAX_IDLE_CHECKS:
            await asyncio.sleep(_WATCH_EVERY_S)
            is_up = self.client.is_connected
            self._idle_checks = 0 if is_up else self._idle_checks + 1
        why = self.client.last_error or "the client has stopped trying to reconnect"
        abort_service(f"the connection to NATS is lost for good: {why}")

    async def _on_error(self, error: Exception) -> None:
        self._idle_checks = 0  # Each failed try to reconnect comes here.
        log.warning("NATS error", error=repr(error))
        if isinstance(error, nats.errors.SlowConsumerError):
            self._announce_gap()

    async def _on_reconnect(self) -> None:
        log.info("reconnected to NATS")
        self._announce_gap()

    def _announce_gap(self) -> None:
        for callback in self.on_gap:
            callback()


async def respond(question: Msg, answer: bytes) -> None:
    """Reply to `Bus.ask`."""
    question.headers = None  # The client would echo them, making a full part too large.
    for part in sizes.split(answer):
        await question.respond(part)


def tls_context(settings: ServiceSettings) -> ssl.SSLContext | None:
    """None without a CA file. A `tls://` address is then checked against the system's roots."""
    if settings.nats_ca_file is None:
        return None
    try:
        return ssl.create_default_context(cafile=settings.nats_ca_file)
    except OSError as error:
        raise SettingsError(f"SANDLOT_NATS_CA_FILE={settings.nats_ca_file}: {error}") from None


async def _dispatch(
    message: Msg,
    assembler: sizes.Assembler,
    decoder: msgspec.json.Decoder[T],
    handle: Callable[[str, T], Awaitable[None]],
) -> Callable[[], Awaitable[None]]:
    """Handle a message, and return how to acknowledge it: ack, nak or term."""
    if (payload := assembler.add(message.data)) is None:
        return message.ack
    try:
        body = decoder.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        log.error("dropped an unreadable message", subject=message.subject, error=str(error))
        return message.term
    try:
        await handle(message.subject, body)
    except Exception:
        log.exception("handling a message failed", subject=message.subject)
        return partial(message.nak, delay=1)
    return message.ack
