"""Room on the volume. btrfs turns read-only if the disk under its image fills up."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from sandlot_shared.errors import Cause, Failed
from sandlot_worker.machines.layout import Layout

_MIB = 1024 * 1024
# For the filesystem's own records, and for what running guests write meanwhile.
_RESERVE_BYTES = 256 * _MIB
_COMFORTABLE_BYTES = 4096 * _MIB


class Space:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._promised_bytes = 0
        self._refused_bytes = 0

    @contextmanager
    def promised(self, size_bytes: int) -> Iterator[None]:
        """Keeps captures that run at once from counting on the same room."""
        free_bytes, needed_bytes = self._free_bytes(), size_bytes + _RESERVE_BYTES
        if free_bytes < needed_bytes:
            self._refused_bytes = needed_bytes
            raise Failed(
                Cause.HOST_DISK_FULL,
                f"the worker's disk has {max(free_bytes, 0) // _MIB} MiB free, "
                f"and the snapshot may need {needed_bytes // _MIB} MiB",
            )
        self._promised_bytes += size_bytes
        try:
            yield
        finally:
            self._promised_bytes -= size_bytes

    def take_shortfall(self) -> int:
        """The bytes that caches should give up. A refused capture counts once."""
        comfortable = min(_COMFORTABLE_BYTES, shutil.disk_usage(self._layout.volume).total // 8)
        wanted, self._refused_bytes = max(comfortable, self._refused_bytes), 0
        return max(wanted - self._free_bytes(), 0)

    def _free_bytes(self) -> int:
        places = (self._layout.volume, self._layout.root)
        return min(shutil.disk_usage(place).free for place in places) - self._promised_bytes
