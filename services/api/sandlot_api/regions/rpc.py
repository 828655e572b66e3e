"""Typed questions to another region. A `RequestError` there is raised again here."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import msgspec

from sandlot_api.regions.peers import Peers
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.store import OUTAGES

Q = TypeVar("Q")
A = TypeVar("A")


class Topic(Generic[Q, A]):
    def __init__(self, name: str, question_type: Any, answer_type: Any) -> None:
        self._name = name
        self._questions = msgspec.msgpack.Decoder(question_type)
        self._answers = msgspec.msgpack.Decoder(answer_type)

    async def ask(self, peers: Peers, region: str, question: Q) -> A:
        """Raises `Unreachable`, or what the handler has raised."""
        packed = await peers.ask(region, self._name, msgspec.msgpack.encode(question))
        refusal, raw = msgspec.msgpack.decode(
            packed, type=tuple[tuple[Code, str] | None, msgspec.Raw]
        )
        if refusal:
            raise RequestError(*refusal)
        answer: A = self._answers.decode(raw)
        return answer

    def serve(self, peers: Peers, handler: Callable[[Q], Awaitable[A]]) -> None:
        async def answer(question: bytes) -> bytes:
            try:
                return msgspec.msgpack.encode(
                    (None, await handler(self._questions.decode(question)))
                )
            except RequestError as error:
                refusal = error.code, error.message
            except OUTAGES:
                refusal = Code.UNAVAILABLE, f"the database of {peers.region} is not answering"
            return msgspec.msgpack.encode((refusal, None))

        peers.handlers[self._name] = answer
