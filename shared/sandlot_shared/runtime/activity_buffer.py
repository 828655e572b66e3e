"""Buffers activity events (commands, egress, transfers, build output) and sends them in batches.

Adding an event never waits. Events over a limit are dropped and counted, and the count becomes an
event itself.
"""

import asyncio
import itertools
import secrets
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from sandlot_shared.domain.events import Activity, ActivityDropped
from sandlot_shared.protocol.messages import ActivityBatch, ActivityEvent
from sandlot_shared.runtime.rate_limit import TokenBucket
from sandlot_shared.runtime.retries import PeriodicTask

# The rate limit is per sandbox and per event type, so a flood of one type cannot crowd out another.
EVENTS_PER_S = 20
BURST = 200

# How many rate-limited events, and how many events in all, may wait to be sent.
_MAX_WAITING = 20_000
_MAX_WAITING_IN_ALL = 200_000
# A batch of this many fits in one bus message, even if each event is a chunk of build output.
_BATCH = 32
_BATCH_WINDOW_S = 0.1
_DROPS_COUNTED_EVERY_S = 1.0


class ActivityBuffer:
    def __init__(self, store: Callable[[ActivityBatch], Awaitable[None]]) -> None:
        self._store = store
        self._waiting: list[ActivityEvent] = []
        self._buckets = defaultdict[tuple[str, str], TokenBucket](
            lambda: TokenBucket(EVENTS_PER_S, BURST)
        )
        self._rate_limited_ids: set[str] = set()
        self._dropped = Counter[str]()
        process_token = secrets.token_hex(8)
        self._ids = (f"{process_token}-{number}" for number in itertools.count())
        self._sending = PeriodicTask("history", self._send, period_s=60)

    def add_rate_limited(self, sandbox_id: str, event: Activity, actor: str | None = None) -> None:
        """Adds an event of a kind that a guest or a caller can cause at will."""
        has_room = len(self._rate_limited_ids) < _MAX_WAITING
        if has_room and self._buckets[sandbox_id, event.type].take():
            self._append(sandbox_id, event, actor)
            self._rate_limited_ids.add(self._waiting[-1].id)
        else:
            self._drop(sandbox_id)

    def add(self, sandbox_id: str, event: Activity) -> None:
        """Adds an event that a caller or the worker paces. A busy guest cannot crowd it out."""
        if len(self._waiting) < _MAX_WAITING_IN_ALL:
            self._append(sandbox_id, event)
        else:
            self._drop(sandbox_id)

    async def run(self) -> None:
        await self._sending.run()

    async def flush(self) -> None:
        """Sends what is left, once `run` has been canceled."""
        self._count_drops()
        await self._send()

    def _drop(self, sandbox_id: str) -> None:
        if not self._dropped:
            asyncio.get_running_loop().call_later(_DROPS_COUNTED_EVERY_S, self._count_drops)
        self._dropped[sandbox_id] += 1

    def _count_drops(self) -> None:
        if len(self._waiting) >= _MAX_WAITING:
            asyncio.get_running_loop().call_later(_DROPS_COUNTED_EVERY_S, self._count_drops)
            return
        for sandbox_id, count in self._dropped.items():
            self._append(sandbox_id, ActivityDropped(count))
        self._dropped.clear()

    def _append(self, sandbox_id: str, event: Activity, actor: str | None = None) -> None:
        now = datetime.now(UTC)
        self._waiting.append(ActivityEvent(next(self._ids), sandbox_id, now, event, actor))
        self._sending.nudge()

    async def _send(self) -> None:
        while self._waiting:
            # Wait for a batch to fill. This also leaves the CPU to the call that caused the event.
            await asyncio.sleep(_BATCH_WINDOW_S * (len(self._waiting) < _BATCH))
            batch = self._waiting[:_BATCH]
            await self._store(ActivityBatch(batch))
            del self._waiting[: len(batch)]
            self._rate_limited_ids.difference_update(each.id for each in batch)
        for idle in [key for key, bucket in self._buckets.items() if bucket.is_full]:
            del self._buckets[idle]
