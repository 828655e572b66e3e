"""The worker's lease, which keeps a sandbox from running on two workers at once.

Some sandboxes are restored elsewhere when their worker is lost. Those may run here only while the
lease holds. Each heartbeat reply renews it, and the scheduler waits until after it has lapsed
before it restores them.
"""

import asyncio
import time
from collections.abc import Callable
from datetime import datetime

from sandlot_shared.protocol.messages import HeartbeatReply, Order


class Lease:
    """Calls `on_change` at each renewal, and when the lease lapses."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        # When the lease lapses, by `time.monotonic`.
        self.until = 0.0
        # Sandboxes, with their epochs, that the scheduler no longer has on this worker.
        self.disowned: dict[str, int] = {}
        self._on_change = on_change
        # The start of the unbroken lease. It is by the scheduler's clock, like an order's
        # `sent_at`.
        self._held_since: datetime | None = None
        self._lapse: asyncio.TimerHandle | None = None

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() >= self.until

    def renew(self, asked_at: float, reply: HeartbeatReply) -> None:
        """The lease counts from `asked_at`, when the heartbeat was sent, not from its reply."""
        if self.has_lapsed:
            self._held_since = reply.answered_at
        elif self._held_since and reply.answered_at:
            # If a scheduler's clock has jumped back, its new orders must not all look stale.
            self._held_since = min(self._held_since, reply.answered_at)
        self.until, self.disowned = asked_at + reply.lease_s, reply.disowned
        if self._lapse:
            self._lapse.cancel()
        # Fire slightly late, because the event loop's clock is coarser than `time.monotonic`.
        left_s = self.until - time.monotonic() + 0.01
        self._lapse = asyncio.get_running_loop().call_later(left_s, self._on_change)
        self._on_change()

    def fences(self, order: Order) -> bool:
        """Whether the order's sandbox must stay paused, because it may be running elsewhere."""
        is_disowned = self.disowned.get(order.sandbox_id) == order.epoch
        return order.needs_lease and (self.has_lapsed or is_disowned)

    def is_stale(self, order: Order) -> bool:
        """Whether this is an order to start a VM that was sent before a gap in the lease.

        The sandbox may have been placed elsewhere during the gap. If the order is still valid, the
        scheduler sends it again.
        """
        if order.start is None or order.sent_at is None:
            return False
        return self.has_lapsed or self._held_since is None or order.sent_at < self._held_since
