"""The file through which a snapshotter tells its worker whether the object store works.

The file holds the error, or is empty. A recent modification time shows that the snapshotter is
alive.
"""

import time
from contextlib import suppress
from pathlib import Path

# Longer than a health check takes when the object store never answers.
_SILENT_AFTER_S = 90


class StoreHealthFile:
    def __init__(self, data_dir: str) -> None:
        self._path = Path(data_dir, "worker", "store-health")
        self._opened_at = time.time()

    def write(self, error: str | None) -> None:
        """The file is empty while the store works, so writing it succeeds even on a full disk."""
        draft = self._path.with_suffix(".new")
        draft.write_text(error or "")
        draft.replace(self._path)

    def read_error(self) -> str | None:
        written_at, error = 0.0, ""
        with suppress(FileNotFoundError):
            written_at, error = self._path.stat().st_mtime, self._path.read_text()
        if time.time() - max(written_at, self._opened_at) > _SILENT_AFTER_S:
            return "its snapshotter is not running"
        return error or None
