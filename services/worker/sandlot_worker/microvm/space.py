"""Measures and rations free space on the datastore, and on the host disk that holds its image.

The image is sparse, so the datastore can report space that the host disk lacks. If btrfs runs into
that, it turns read-only. So every check uses the smaller of the two.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_worker.microvm.gauge import MIB, Gauge, disk_reserve
from sandlot_worker.microvm.host import filesystem
from sandlot_worker.microvm.layout import Layout


class DiskSpace:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._promised_bytes = 0
        self._refused_bytes = 0

    @property
    def capacity_bytes(self) -> int:
        return min(
            shutil.disk_usage(each).total for each in (self._layout.datastore, self._layout.root)
        )

    @property
    def is_read_only(self) -> bool:
        return filesystem.is_read_only(self._layout.datastore)

    @property
    def needs_remount(self) -> bool:
        """Whether the datastore is read-only, and the host disk has space again."""
        under = shutil.disk_usage(self._layout.root)
        has_room = under.free >= disk_reserve(under.total) // 4
        return has_room and self._layout.datastore_image.exists() and self.is_read_only

    def gauge(self) -> Gauge:
        """Reads the datastore or the host disk, whichever has less free space."""
        both = [shutil.disk_usage(each) for each in (self._layout.datastore, self._layout.root)]
        fuller = min(both, key=lambda usage: usage.free)
        free_bytes = fuller.free - filesystem.unwritten_bytes(self._layout.datastore)
        reserve_bytes = disk_reserve(min(usage.total for usage in both))
        return Gauge(0 if self.is_read_only else free_bytes, fuller.total, reserve_bytes)

    def require_space(self, size_bytes: int = 0) -> None:
        """Raises `Failed` unless the bytes fit outside the reserve. For builds and uploads."""
        gauge = self.gauge()
        self._require(gauge, size_bytes + gauge.reserve_bytes, "the build")

    def require_space_to_start(self) -> None:
        gauge = self.gauge()
        self._require(gauge, gauge.floor_bytes, "a start")

    def require_space_for_checkpoint(self, size_bytes: int) -> None:
        """Nobody waits for a checkpoint, so it must not use space that new sandboxes need."""
        gauge = self.gauge()
        needed_bytes = self._promised_bytes + size_bytes + gauge.short_bytes
        self._require(gauge, needed_bytes, "a checkpoint")

    @contextmanager
    def promised(self, size_bytes: int, *, is_last_resort: bool) -> Iterator[None]:
        """Sets space aside for a capture, so that concurrent ones do not count on the same space.

        A suspend is the last resort for emptying a full worker, so it may use more of the reserve.
        """
        gauge = self.gauge()
        kept_bytes = gauge.floor_bytes if is_last_resort else gauge.wake_bytes
        if is_last_resort and self._has_room_under_image(size_bytes + kept_bytes):
            # Only the datastore is short, and no database needs space inside it.
            kept_bytes //= 4
        self._require(gauge, self._promised_bytes + size_bytes + kept_bytes, "the snapshot")
        self._promised_bytes += size_bytes
        try:
            yield
        finally:
            self._promised_bytes -= size_bytes

    def take_shortfall(self) -> int:
        """How many bytes caches should evict. This includes the last refused request, once."""
        gauge = self.gauge()
        wanted = max(gauge.comfortable_bytes + self._promised_bytes, self._refused_bytes)
        self._refused_bytes = 0
        return max(wanted - gauge.free_bytes, 0)

    def trim(self) -> None:
        """Frees deleted files' blocks now, in the datastore and on the host disk. Blocking."""
        if self._layout.datastore_image.exists() and not self.is_read_only:
            filesystem.commit(self._layout.datastore)
            # The host's file system may not support punching holes.
            with suppress(OSError):
                filesystem.trim(self._layout.datastore)

    def _has_room_under_image(self, size_bytes: int) -> bool:
        coming_bytes = self._promised_bytes + filesystem.unwritten_bytes(self._layout.datastore)
        free_bytes = shutil.disk_usage(self._layout.root).free - coming_bytes
        return self._layout.datastore_image.exists() and free_bytes >= size_bytes

    def _require(self, gauge: Gauge, needed_bytes: int, purpose: str) -> None:
        if gauge.free_bytes < needed_bytes:
            self._refused_bytes = needed_bytes
            raise Failed(
                Cause.HOST_DISK_FULL,
                f"the worker's disk has {gauge.free_mib} MiB free, "
                f"and {purpose} may need {needed_bytes // MIB} MiB",
            )
