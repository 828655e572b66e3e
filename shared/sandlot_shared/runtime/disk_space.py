"""Reserves a file system's last space for guests and PostgreSQL, whose writes must not fail."""

import errno
import os
import shutil
from pathlib import Path

_RESERVE_BYTES = 512 * 2**20


def require_room(size_bytes: int, *places: Path) -> None:
    """Raises `ENOSPC` if writing `size_bytes` would cut into the reserve at any of the places."""
    for place in places:
        usage = shutil.disk_usage(place)
        if usage.free - size_bytes < min(_RESERVE_BYTES, usage.total // 8):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
