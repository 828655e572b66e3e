"""Sends what happens inside sandboxes to their history, in batches and off every hot path."""

import asyncio
import itertools
import secrets
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from sandlot_shared.buckets import TokenBucket
from sandlot_shared.events import Activity, ActivityDropped
from sandlot_shared.messages import ActivityBatch, Noted
from sandlot_shared.retries import Routine

# For each sandbox.
EVENTS_PER_S = 20
BURST = 200

_MOST_WAITING = 20_000
# With a build's output in each, this many still fit one message.
_BATCH = 32
_REST_S = 0.1
_DROPS_COUNTED_EVERY_S = 1.0


class Journal:
    def __init__(self, store: Callable[[ActivityBatch], Awaitable[None]]) -> None:
        self._store = store
        self._waiting: list[Noted] = []
        self._allowances = defaultdict[str, TokenBucket](lambda: TokenBucket(EVENTS_PER_S, BURST))
        self._dropped = Counter[str]()
        life = secrets.token_hex(8)
        self._ids = (f"{life}-{number}" for number in itertools.count())
        self._sending = Routine("history", self._send, period_s=60)

    def note(self, sandbox_id: str, event: Activity, key: str | None = None) -> None:
        """Of a sandbox's events with one `key`, only the first is stored."""
        if len(self._waiting) < _MOST_WAITING and self._allowances[sandbox_id].take():
            self._add(sandbox_id, event, key)
            return
        if not self._dropped:
            asyncio.get_running_loop().call_later(_DROPS_COUNTED_EVERY_S, self._count_drops)
        self._dropped[sandbox_id] += 1

    def note_always(self, sandbox_id: str, event: Activity) -> None:
        """For what the worker paces by itself, and a busy guest must not crowd out."""
        if len(self._waiting) < 2 * _MOST_WAITING:
            self._add(sandbox_id, event)

    async def run(self) -> None:
        await self._sending.run()

    def _count_drops(self) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            asyncio.get_running_loop().call_later(_DROPS_COUNTED_EVERY_S, self._count_drops)
            return
        for sandbox_id, count in self._dropped.items():
            self._add(sandbox_id, ActivityDropped(count))
        self._dropped.clear()

    def _add(self, sandbox_id: str, event: Activity, key: str | None = None) -> None:
        self._waiting.append(Noted(key or next(self._ids), sandbox_id, datetime.now(UTC), event))
        self._sending.nudge()

    async def _send(self) -> None:
        while self._waiting:
            # First, so that the call that caused it has the CPU to itself.
            await asyncio.sleep(_REST_S * (len(self._waiting) < _BATCH))
            batch = self._waiting[:_BATCH]
            await self._store(ActivityBatch(batch))
            del self._waiting[: len(batch)]
        for sandbox_id in [key for key, bucket in self._allowances.items() if bucket.is_full]:
            del self._allowances[sandbox_id]
