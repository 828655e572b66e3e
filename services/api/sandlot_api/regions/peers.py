"""Requests to other regions' apis over the NATS leaf link, encrypted with the shared peer key."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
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
# Older questions are ignored, which limits the replay of one that was captured on the link.
_MAX_QUESTION_AGE_S = 300


class Unreachable(RequestError):
    def __init__(self, region: str) -> None:
        super().__init__(Code.UNAVAILABLE, f"the region {region} is not answering")


class _Question(msgspec.Struct):
    topic: str
    asked_at: float
    body: bytes
    format: int = _FORMAT


class _Part(msgspec.Struct):
    """A part of an answer. One without data is a keepalive."""

    number: int
    data: bytes = b""
    is_last: bool = False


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
        self._awaited: dict[str, asyncio.Queue[bytes]] = {}
        self._work: dict[str, asyncio.Future[bytes]] = {}
        self._answering = Background()
        if self.others and not settings.peer_key_file:
            raise SettingsError("SANDLOT_REGIONS needs SANDLOT_PEER_KEY_FILE, the same in each")
        key = keys.read_key(settings.peer_key_file) if settings.peer_key_file else keys.new_key()
        self._box = Aead(keys.derive(key, "peers"))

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
        reply = self._new_subject()
        parts = self._awaited[reply] = asyncio.Queue[bytes]()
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
                sealed = await asyncio.wait_for(parts.get(), _SILENCE_S)
                part = msgspec.msgpack.decode(self._box.decrypt(sealed, reply.encode()), type=_Part)
                if part.number != len(answer):
                    raise Unreachable(region)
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
            parts.put_nowait(message.data)
        elif work := self._work.get(message.subject):
            with suppress(CryptoError):
                self._box.decrypt(message.data, message.subject.encode())
                work.cancel()
        elif message.reply:
            # The asker has gone, so tell the other region to cancel its work.
            with suppress(CryptoError, nats.errors.Error):
                self._box.decrypt(message.data, message.subject.encode())
                await self._bus.client.publish(message.reply, self._sealed(_Part(0), message.reply))

    async def _on_question(self, message: Msg) -> None:
        try:
            clear = self._box.decrypt(message.data, (message.subject + message.reply).encode())
        except CryptoError:
            log.warning("a region asks with another SANDLOT_PEER_KEY_FILE than ours")
            return
        question = msgspec.msgpack.decode(clear, type=_Question)
        if (
            question.format <= _FORMAT
            and abs(time.time() - question.asked_at) < _MAX_QUESTION_AGE_S
        ):
            self._answering.start(self._answer(question, message.reply))

    async def _answer(self, question: _Question, reply: str) -> None:
        """Runs the handler and sends its answer. If the handler fails, the asker times out."""
        numbers, to_cancel = itertools.count(), self._new_subject()

        async def send(data: bytes = b"", is_last: bool = False) -> None:
            part = _Part(next(numbers), data, is_last)
            await self._bus.client.publish(reply, self._sealed(part, reply), to_cancel)

        work = asyncio.ensure_future(self.handlers[question.topic](question.body))
        self._work[to_cancel] = work
        try:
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
        finally:
            del self._work[to_cancel]

    def _new_subject(self) -> str:
        return self._bus.subjects.peer_answers(f"{self._name}.{secrets.token_hex(12)}")

    def _sealed(self, message: msgspec.Struct, context: str) -> bytes:
        return bytes(self._box.encrypt(msgspec.msgpack.encode(message), context.encode()))
