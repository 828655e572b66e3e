"""How long this worker may go on running the sandboxes that would be restored elsewhere."""

import asyncio
import time
from collections.abc import Callable
from datetime import datetime

from sandlot_shared.messages import Order, Welcome


class Lease:
    """The scheduler waits longer than `until` before it restores one, so two copies never run."""

    def __init__(self) -> None:
        self.until = 0.0
        self.disowned: dict[str, int] = {}
        self.on_change: Callable[[], None] = lambda: None
        # By the scheduler's clock, as an order's `sent_at` is.
        self._held_since: datetime | None = None
        self._lapse: asyncio.TimerHandle | None = None

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() >= self.until

    def renew(self, asked_at: float, welcome: Welcome) -> None:
        if self.has_lapsed:
            self._held_since = welcome.answered_at
        self.until, self.disowned = asked_at + welcome.lease_s, welcome.disowned
        if self._lapse:
            self._lapse.cancel()
        # A little late, since the loop's clock is coarser than ours.
        left_s = self.until - time.monotonic() + 0.01
        self._lapse = asyncio.get_running_loop().call_later(left_s, self.on_change)
        self.on_change()

    def forbids(self, order: Order) -> bool:
        is_disowned = self.disowned.get(order.sandbox_id) == order.epoch
        return order.needs_lease and (self.has_lapsed or is_disowned)

    def distrusts(self, order: Order) -> bool:
        """An order to start a VM, from before a gap in the lease, may have gone elsewhere since.

        If it still holds, the scheduler sends it again.
        """
        if order.start is None or order.sent_at is None:
            return False
        return self.has_lapsed or self._held_since is None or order.sent_at < self._held_since
