"""The thresholds for low disk or memory, and the choice of which VMs to hold. No I/O.

Each threshold is an amount of free space, as a multiple of the reserve:

    2     caches are evicted and pools shrink
    1.25  the worker takes no sandboxes until it is back at 1.5, and makes no checkpoints
    1     builds and uploads are refused, and a VM that takes more than its share is held
    0.5   a held VM is not woken, and only a capture that leaves its VM paused is made
    0.25  the floor, which is left to PostgreSQL, NATS and the file system's metadata
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

MIB = 1024**2
_GIB = 1024**3
_MIN_SHARE_BYTES = MIB

Consumer = TypeVar("Consumer", bound=Hashable)


@dataclass(frozen=True)
class Gauge:
    """One reading of disk or memory, with its thresholds."""

    free_bytes: int
    total_bytes: int
    reserve_bytes: int

    @property
    def comfortable_bytes(self) -> int:
        return 2 * self.reserve_bytes

    @property
    def short_bytes(self) -> int:
        return self.reserve_bytes * 5 // 4

    @property
    def wake_bytes(self) -> int:
        return self.reserve_bytes // 2

    @property
    def floor_bytes(self) -> int:
        return self.reserve_bytes // 4

    @property
    def is_low(self) -> bool:
        return self.free_bytes < self.comfortable_bytes

    @property
    def free_mib(self) -> int:
        return max(self.free_bytes, 0) // MIB

    def is_short(self, was_short: bool) -> bool:
        return self.free_bytes < (self.reserve_bytes * 1.5 if was_short else self.short_bytes)


def disk_reserve(total_bytes: int) -> int:
    return min(2 * _GIB, total_bytes // 4)


def memory_reserve(total_bytes: int) -> int:
    return min(max(512 * MIB, total_bytes // 16), 4 * _GIB, total_bytes // 4)


class _Mark(NamedTuple):
    """A consumer's readings since free space fell into the reserve."""

    first_total: int
    last_total: int
    max_free: int


class FairShares(Generic[Consumer]):
    """Within the reserve, each consumer may take a quarter of what is left above the floor.

    The share shrinks with what is left, so any number of consumers are stopped before the floor,
    the fastest first. One that takes little, or has stopped growing, keeps running.
    """

    def __init__(self) -> None:
        self._marks: dict[Consumer, _Mark] = {}

    def exceeded(self, gauge: Gauge, taken: Mapping[Consumer, int]) -> list[Consumer]:
        """Returns the consumers that are over their share.

        `taken` has each consumer's running total. The count restarts for those that are returned,
        and for those missing from `taken`.
        """
        share_bytes = max((gauge.free_bytes - gauge.floor_bytes) // 4, _MIN_SHARE_BYTES)
        marks, self._marks, greedy = self._marks, {}, []
        for consumer, total in taken.items():
            mark = marks.get(consumer, _Mark(total, total, gauge.free_bytes))
            max_free = max(mark.max_free, gauge.free_bytes)
            # Rewriting the same blocks uses no space, so count no more than free space has fallen.
            taken_bytes = min(total - mark.first_total, max_free - gauge.free_bytes)
            if taken_bytes > share_bytes and total > mark.last_total:
                greedy.append(consumer)
            else:
                self._marks[consumer] = _Mark(mark.first_total, total, max_free)
        return greedy
