"""Requests to other regions' apis over the NATS leaf link, encrypted with the shared peer key."""

import asyncio
import hmac
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import msgspec
import nats.errors
import structlog
from nacl.exceptions import CryptoError
from nacl.secret import Aead
from nats.aio.msg import Msg

from sandlot_shared.bus import sizes
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import API, Subjects
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.background import Background
from sandlot_shared.runtime.settings import ApiSettings, SettingsError, by_region

log = structlog.get_logger()

Handler = Callable[[bytes], Awaitable[bytes]]

# Fits in the bus's limit of 1 MiB. An answer may have many parts, but a question has only one.
PART_BYTES = 900 * 1024
_FORMAT = 1
_KEEPALIVE_S = 1.0
_SILENCE_S = 5.0
# A question that seems older may be a replay, or may have been held up until its asker gave up. Or
# a clock is wrong. So it is answered only once its asker confirms that it still waits.
_FRESH_S = 5.0
_FAILED = -1


class Unreachable(RequestError):
    def __init__(self, region: str) -> None:
        super().__init__(Code.UNAVAILABLE, f"the region {region} is not answering")
        self.region = region


class _Question(msgspec.Struct):
    topic: str
    asked_at: float
    body: bytes
    format: int = _FORMAT


class _Part(msgspec.Struct):
    """A part of an answer. One without data is a keepalive, and one out of turn ends the wait."""

    number: int
    data: bytes = b""
    is_last: bool = False
    wants_confirmation: bool = False


class Peers:
    def __init__(self, settings: ApiSettings, bus: Bus) -> None:
        self.region = settings.region
        urls = by_region("regions", settings.regions)
        self.urls = {region: url.rstrip("/") for region, url in urls.items()}
        self.others = sorted(self.urls.keys() - {self.region})
        self.reachable = {self.region}
        self.handlers: dict[str, Handler] = {}
        self._bus = bus
        self._name = secrets.token_hex(8)
        self.silent: set[str] = set()
        """The regions that did not answer the last question, and have answered none since."""
        self._heard_at: dict[str, float] = {}
        self._awaited: dict[str, asyncio.Queue[Msg]] = {}
        self._work: dict[str, asyncio.Future[bytes]] = {}
        self._answering = Background()
        if self.others and not settings.peer_key_file:
            raise SettingsError("SANDLOT_REGIONS needs SANDLOT_PEER_KEY_FILE, the same in each")
        key = keys.read_key(settings.peer_key_file) if settings.peer_key_file else keys.new_key()
        self._box = Aead(keys.derive(key, "peers"))
        self.tunnel_box = Aead(keys.derive(key, "tunnels"))
        self.token_key = keys.derive(key, "tokens") if self.others else None
        """Signs what must still be valid after a sandbox has moved."""
        self._digest_key = keys.derive(key, "digests")

    def require_known(self, field: str, regions: Iterable[str]) -> None:
        known = [self.region, *self.others]
        for each in regions:
            if each not in known:
                why = f"there is none called {each[:64]}; there is {', '.join(known)}"
                raise RequestError(Code.INVALID_REQUEST, f"{field}: {why}")

    def region_called(self, name_or_url: str) -> str | None:
        given = name_or_url.lower().rstrip("/")
        return next((e for e, url in self.urls.items() if given in (e, url.lower())), None)

    def digest(self, value: object) -> str:
        """An HMAC that is the same in every region."""
        return hmac.digest(
            self._digest_key, msgspec.json.encode(value, order="sorted"), "sha256"
        ).hex()

    async def listen(self) -> None:
        client, subjects = self._bus.client, self._bus.subjects
        if self.others:
            await client.subscribe(subjects.peer_answers(f"{self._name}.*"), cb=self._on_part)
            await client.subscribe(subjects.peer_questions, API, cb=self._on_question)

    async def ask(self, region: str, topic: str, body: bytes) -> bytes:
        """Sends a request and waits for as long as the region sends keepalives.

        Raises `Unreachable`.
        """
        if region == self.region:
            return await self.handlers[topic](body)
        asked_at = time.monotonic()
        try:
            answer = await self._ask(region, topic, body)
        except Unreachable:
            if self._heard_at.get(region, 0) < asked_at:
                self.silent.add(region)
            raise
        self._heard_at[region] = time.monotonic()
        self.silent.discard(region)
        return answer

    async def _ask(self, region: str, topic: str, body: bytes) -> bytes:
        reply = self._new_subject()
        parts = self._awaited[reply] = asyncio.Queue[Msg]()
        subject, answer = Subjects(region).peer_questions, list[bytes]()
        try:
            question = self._sealed(_Question(topic, time.time(), body), subject + reply)
            if not self._bus.client.is_connected:
                # Fail now, or the client would buffer the question and send it when nobody waits
                # any more.
                raise Unreachable(region)
            await self._bus.client.publish(subject, sizes.checked(question), reply)
            while True:
                # If nobody is subscribed, NATS itself replies, and that reply fails to decrypt.
                message = await asyncio.wait_for(parts.get(), _SILENCE_S)
                part = self._opened(message)
                if part.number != len(answer):
                    raise Unreachable(region)
                if part.wants_confirmation:
                    await self._publish(message.reply, _Part(0))
                answer.append(part.data)
                if part.is_last:
                    return b"".join(answer)
        except sizes.MessageTooLarge as error:
            why = f"the request takes {error}; send it to {self.urls[region]}"
            raise RequestError(Code.TOO_LARGE, why) from None
        except (TimeoutError, CryptoError, nats.errors.Error):
            raise Unreachable(region) from None
        finally:
            del self._awaited[reply]

    async def _on_part(self, message: Msg) -> None:
        if parts := self._awaited.get(message.subject):
            parts.put_nowait(message)
            return
        with suppress(CryptoError, nats.errors.Error):
            part = self._opened(message)
            if work := self._work.get(message.subject):
                work.cancel()
            elif message.reply and not part.wants_confirmation:
                # The asker has gone, so tell the other region to cancel its work.
                await self._publish(message.reply, _Part(0))

    async def _on_question(self, message: Msg) -> None:
        try:
            clear = self._box.decrypt(message.data, (message.subject + message.reply).encode())
        except CryptoError:
            log.warning("a region asks with another SANDLOT_PEER_KEY_FILE than ours")
            return
        question = msgspec.msgpack.decode(clear, type=_Question)
        if question.format <= _FORMAT:
            self._answering.start(self._answer(question, message.reply))

    async def _answer(self, question: _Question, reply: str) -> None:
        """Runs the handler and sends its answer. If that fails, the asker gets `Unreachable`."""
        numbers, to_cancel = itertools.count(), self._new_subject()

        async def send(data: bytes = b"", is_last: bool = False) -> None:
            await self._publish(reply, _Part(next(numbers), data, is_last), to_cancel)

        is_fresh = abs(time.time() - question.asked_at) < _FRESH_S
        if not (is_fresh or await self._is_confirmed(reply, next(numbers))):
            return
        try:
            work = asyncio.ensure_future(self.handlers[question.topic](question.body))
            self._work[to_cancel] = work
            while not (await asyncio.wait([work], timeout=_KEEPALIVE_S))[0]:
                with suppress(nats.errors.Error):
                    await send()
            if work.cancelled():
                return
            answer = work.result()
            for at in range(0, len(answer) or 1, PART_BYTES):
                await send(answer[at : at + PART_BYTES], at + PART_BYTES >= len(answer))
        except Exception as error:
            log.warning("could not answer another region", topic=question.topic, error=repr(error))
            with suppress(nats.errors.Error):
                await self._publish(reply, _Part(_FAILED))
        finally:
            self._work.pop(to_cancel, None)

    async def _is_confirmed(self, reply: str, number: int) -> bool:
        """The confirmation is sealed to a new subject, so no earlier one can be replayed."""
        subject = self._new_subject()
        confirmations = self._awaited[subject] = asyncio.Queue[Msg]()
        try:
            await self._publish(reply, _Part(number, wants_confirmation=True), subject)
            self._opened(await asyncio.wait_for(confirmations.get(), _SILENCE_S))
        except (TimeoutError, CryptoError, nats.errors.Error):
            return False
        finally:
            del self._awaited[subject]
        return True

    async def _publish(self, subject: str, part: _Part, reply: str = "") -> None:
        await self._bus.client.publish(subject, self._sealed(part, subject), reply)

    def _opened(self, message: Msg) -> _Part:
        clear = self._box.decrypt(message.data, message.subject.encode())
        return msgspec.msgpack.decode(clear, type=_Part)

    def _new_subject(self) -> str:
        return self._bus.subjects.peer_answers(f"{self._name}.{secrets.token_hex(12)}")

    def _sealed(self, message: msgspec.Struct, context: str) -> bytes:
        return bytes(self._box.encrypt(msgspec.msgpack.encode(message), context.encode()))
