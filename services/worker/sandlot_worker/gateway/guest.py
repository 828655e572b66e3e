"""All that the gateway knows of one sandbox."""

import asyncio
import math
import time
from collections.abc import Callable
from ipaddress import IPv4Address
from typing import TypeVar

from sandlot_shared.buckets import TokenBucket
from sandlot_shared.egress.entries import Host
from sandlot_shared.egress.rules import Rules
from sandlot_shared.events import EgressAllowed, EgressDenied
from sandlot_shared.wire import Denial
from sandlot_worker.gateway import messages
from sandlot_worker.gateway.outside import Outside, Unreachable

K = TypeVar("K")
V = TypeVar("V")

_REMEMBERED = 1024
_NAMES_PER_ADDRESS = 8
_ALLOWED_NOTED_EVERY_S = 60
_MAX_SHOWN_LENGTH = 300
_STEPS_PER_TURN = 32
_REST_S = 0.05
_STALE_SECRETS_S = 300


class Guest:
    def __init__(
        self,
        sandbox_id: str,
        rules: Rules,
        outside: Outside,
        send: Callable[[messages.ToWorker], None],
    ) -> None:
        self.rules = rules
        self.outside = outside
        # All guests share one thread. A 403 over TLS needs a certificate, at 2 ms each.
        self.explanations = TokenBucket(per_s=20, burst=100)
        self._steps = TokenBucket(per_s=10_000, burst=1000)
        self._steps_taken = 0
        self._id = sandbox_id
        self._send = send
        self._names: dict[IPv4Address, tuple[str, ...]] = {}
        self._allowed_at: dict[tuple[Host, int], float] = {}
        self._secrets: dict[str, str] = {}
        self._secrets_at = -math.inf
        # Those who wait for the question that is out, and those who came after it was asked.
        self._answered: asyncio.Event | None = None
        self._answered_next: asyncio.Event | None = None

    async def take_turn(self) -> None:
        """Before each step of HTTP, of which one small chunk of input can hold thousands."""
        while not self._steps.take():
            await asyncio.sleep(_REST_S)
        self._steps_taken += 1
        if self._steps_taken % _STEPS_PER_TURN == 0:
            await asyncio.sleep(0)

    def names_at(self, address: IPv4Address) -> tuple[str, ...]:
        return self._names.get(address, ())

    def remember(self, name: str, address: IPv4Address) -> None:
        others = (each for each in self.names_at(address) if each != name)
        _put(self._names, address, (name, *others)[:_NAMES_PER_ADDRESS])

    def note_denial(self, denial: Denial) -> None:
        host, rule = denial.host[:_MAX_SHOWN_LENGTH], denial.rule[:_MAX_SHOWN_LENGTH]
        self._send(messages.Decided(self._id, EgressDenied(host, denial.port, rule, denial.allow)))

    def note_allowed(self, host: Host, port: int) -> None:
        now, last = time.monotonic(), self._allowed_at.get((host, port))
        if last is None or now > last + _ALLOWED_NOTED_EVERY_S:
            _put(self._allowed_at, (host, port), now)
            self._send(messages.Decided(self._id, EgressAllowed(str(host), port)))

    async def secrets(self) -> dict[str, str]:
        """As they are stored now. For the first minutes of an outage, as they were last."""
        if self._answered is None:
            answered = self._answered = asyncio.Event()
            self._send(messages.WantSecrets(self._id))
        else:
            answered = self._answered_next = self._answered_next or asyncio.Event()
        await answered.wait()
        if time.monotonic() > self._secrets_at + _STALE_SECRETS_S:
            raise Unreachable("the secret for this host cannot be fetched now")
        return self._secrets

    def take_secrets(self, values: dict[str, str] | None) -> None:
        if values is not None:
            self._secrets, self._secrets_at = values, time.monotonic()
        if self._answered:
            self._answered.set()
        self._answered, self._answered_next = self._answered_next, None
        if self._answered:
            self._send(messages.WantSecrets(self._id))


def _put(recent: dict[K, V], key: K, value: V) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]
