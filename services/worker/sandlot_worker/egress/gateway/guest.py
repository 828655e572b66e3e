"""The gateway's state for one sandbox: its rules, rate limits, resolved names and secrets."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import IPv4Address
from typing import TypeVar

from sandlot_shared.domain.egress.entries import Host
from sandlot_shared.domain.egress.rules import Rules
from sandlot_shared.domain.events import EgressAllowed, EgressDenied
from sandlot_shared.protocol.wire import Denial
from sandlot_shared.runtime.rate_limit import TokenBucket
from sandlot_worker.egress.gateway import messages
from sandlot_worker.egress.gateway.upstream import Unreachable, Upstream

K = TypeVar("K")
V = TypeVar("V")

_REMEMBERED = 1024
_NAMES_PER_ADDRESS = 8
_REPORT_ALLOWED_EVERY_S = 60
_MAX_SHOWN_LENGTH = 300
_STEPS_PER_TURN = 32
_THROTTLE_S = 0.05
# The share of the gateway's thread that one guest's metered work can take, and how long it can
# save up.
_METERED_SHARE = 0.5
_METERED_BURST_S = 0.04
_STALE_SECRETS_S = 300


class Guest:
    def __init__(
        self,
        sandbox_id: str,
        rules: Rules,
        upstream: Upstream,
        send: Callable[[messages.ToWorker], None],
    ) -> None:
        self.rules = rules
        self.upstream = upstream
        # Limits the 403 answers, because all guests share one thread and one over TLS takes 2 ms
        # for its certificate.
        self.explanations = TokenBucket(per_s=20, burst=100)
        self._steps = TokenBucket(per_s=10_000, burst=1000)
        self._steps_taken = 0
        self._paid_off_at = -math.inf
        self._id = sandbox_id
        self._send = send
        self._names: dict[IPv4Address, tuple[str, ...]] = {}
        self._allowed_at: dict[tuple[Host, int], float] = {}
        self._secrets: dict[str, str] = {}
        self._secrets_at = -math.inf
        # Waiters for the fetch in flight, and waiters for the next one. A request that came after a
        # fetch began must not use its answer, which may be out of date.
        self._answered: asyncio.Event | None = None
        self._answered_next: asyncio.Event | None = None

    async def throttle(self) -> None:
        """Call this before each HTTP event, since one small chunk of input can hold thousands."""
        self._steps_taken += 1
        if self._steps_taken % _STEPS_PER_TURN == 0:
            await asyncio.sleep(0)
        # Nothing yields after this check, or all the guest's connections could pass it together.
        while self._paid_off_at > time.monotonic() or not self._steps.take():
            await asyncio.sleep(_THROTTLE_S)

    @contextmanager
    def metered(self) -> Iterator[None]:
        """Makes `throttle` wait in return for the time of the block, which must not yield.

        This is for steps whose cost varies widely: an HTTP/2 frame takes from 0.01 to 100 ms.
        """
        began_at = time.monotonic()
        try:
            yield
        finally:
            owed_s = (time.monotonic() - began_at) / _METERED_SHARE
            self._paid_off_at = max(self._paid_off_at, began_at - _METERED_BURST_S) + owed_s

    def names_at(self, address: IPv4Address) -> tuple[str, ...]:
        """The names that this guest's DNS queries resolved to the address, the latest first."""
        return self._names.get(address, ())

    def remember(self, name: str, address: IPv4Address) -> None:
        others = (each for each in self.names_at(address) if each != name)
        _put(self._names, address, (name, *others)[:_NAMES_PER_ADDRESS])

    def report_denial(self, denial: Denial) -> None:
        host, rule = denial.host[:_MAX_SHOWN_LENGTH], denial.rule[:_MAX_SHOWN_LENGTH]
        self._send(messages.Decided(self._id, EgressDenied(host, denial.port, rule, denial.allow)))

    def report_allowed(self, host: Host, port: int) -> None:
        now, last = time.monotonic(), self._allowed_at.get((host, port))
        if last is None or now > last + _REPORT_ALLOWED_EVERY_S:
            _put(self._allowed_at, (host, port), now)
            self._send(messages.Decided(self._id, EgressAllowed(str(host), port)))

    async def secrets(self) -> dict[str, str]:
        """Fetches the current secrets. In the first minutes of an outage, returns the last ones."""
        if self._answered is None:
            answered = self._answered = asyncio.Event()
            self._send(messages.WantSecrets(self._id))
        else:
            answered = self._answered_next = self._answered_next or asyncio.Event()
        await answered.wait()
        if time.monotonic() > self._secrets_at + _STALE_SECRETS_S:
            raise Unreachable("the secret for this host cannot be fetched now")
        return self._secrets

    def set_secrets(self, values: dict[str, str] | None) -> None:
        if values is not None:
            self._secrets, self._secrets_at = values, time.monotonic()
        if self._answered:
            self._answered.set()
        self._answered, self._answered_next = self._answered_next, None
        if self._answered:
            self._send(messages.WantSecrets(self._id))


def _put(recent: dict[K, V], key: K, value: V) -> None:
    """Inserts into a bounded dict, and drops its oldest entry if it is full."""
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]
