"""Disks as they were after a build's steps. Each is a reflink, and the least recently used go."""

import asyncio
import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from sandlot_shared.files import reflink, sync_path
from sandlot_worker.builds.plan import Defaults

_FORMAT = 1
_MOST_DISKS = 512


def key_of(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode((_FORMAT, facts))).hexdigest()


class StepCache:
    def __init__(self, folder: Path, most_bytes: float) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder = folder
        self._most_bytes = most_bytes
        self._pins = Counter[str]()
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    def lock(self, key: str) -> asyncio.Lock:
        """So that builds that start together fetch an image once."""
        return self._locks.setdefault(key, asyncio.Lock())

    @contextmanager
    def pinned(self, *keys: str) -> Iterator[None]:
        self._pins += Counter(keys)
        try:
            yield
        finally:
            self._pins -= Counter(keys)

    def disk(self, key: str) -> Path | None:
        try:
            os.utime(path := self._folder / f"{key}.disk")
        except FileNotFoundError:
            return None
        return path

    def defaults(self, key: str) -> Defaults:
        return msgspec.json.decode((self._folder / f"{key}.json").read_bytes(), type=Defaults)

    def keep(self, key: str, disk: Path, draft: Path, defaults: Defaults | None = None) -> None:
        """Blocks. `draft` is a free name on the same volume."""
        if defaults:
            (self._folder / f"{key}.json").write_bytes(msgspec.json.encode(defaults))
            sync_path(self._folder / f"{key}.json")
        reflink(disk, draft)
        sync_path(draft)
        draft.replace(self._folder / f"{key}.disk")

    def trim(self) -> None:
        """Blocks that disks share are counted for each, so the true use is less."""
        disks = [(path.stat(), path) for path in self._folder.glob("*.disk")]
        disks.sort(key=lambda each: each[0].st_mtime, reverse=True)
        used_bytes = 0
        for number, (status, path) in enumerate(disks):
            used_bytes += status.st_blocks * 512
            if (
                used_bytes > self._most_bytes or number >= _MOST_DISKS
            ) and path.stem not in self._pins:
                path.unlink()
                path.with_suffix(".json").unlink(missing_ok=True)
