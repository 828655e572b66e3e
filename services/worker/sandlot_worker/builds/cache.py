"""The step cache: a reflink of the disk after each build step, evicted least recently used."""

import asyncio
import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from sandlot_shared.runtime.files import reflink, sync_path
from sandlot_worker.builds.defaults import Defaults

_FORMAT = 1
_MAX_DISKS = 512


def key_of(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode((_FORMAT, facts))).hexdigest()


class StepCache:
    def __init__(self, folder: Path, max_bytes: float) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder = folder
        self._max_bytes = max_bytes
        self._pins = Counter[str]()
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._owners = {path.stem: _owner_of(path) for path in folder.glob("*.disk")}

    def lock(self, key: str) -> asyncio.Lock:
        """A lock per key, so that concurrent builds fetch an image only once."""
        return self._locks.setdefault(key, asyncio.Lock())

    @contextmanager
    def pinned(self, *keys: str) -> Iterator[None]:
        """Protects these entries from eviction during the block."""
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

    def keep(
        self, tenant_id: str, key: str, disk: Path, draft: Path, defaults: Defaults | None = None
    ) -> None:
        """Adds a reflink of `disk`. `draft` is an unused path on the same volume. Blocking."""
        (self._folder / f"{key}.owner").write_text(tenant_id)
        if defaults:
            (self._folder / f"{key}.json").write_bytes(msgspec.json.encode(defaults))
            sync_path(self._folder / f"{key}.json")
        reflink(disk, draft)
        sync_path(draft)
        draft.replace(self._folder / f"{key}.disk")
        self._owners[key] = tenant_id

    def tenants(self) -> list[str]:
        """The owners of its entries. The id is empty where that was not recorded."""
        return sorted(set(self._owners.copy().values()))  # `keep` runs in another thread.

    def erase(self, tenant_ids: Collection[str]) -> None:
        """A pinned entry stays, and goes with a later call."""
        for key, owner in self._owners.copy().items():
            if owner in tenant_ids and key not in self._pins:
                self._remove(key)

    def trim(self, max_bytes: float | None = None) -> None:
        """Evicts down to the limit. Shared blocks count once per disk, so the real use is less."""
        disks = [(path.stat(), path) for path in self._folder.glob("*.disk")]
        disks.sort(key=lambda each: each[0].st_mtime, reverse=True)
        used_bytes, max_bytes = 0, self._max_bytes if max_bytes is None else max_bytes
        for number, (status, path) in enumerate(disks):
            used_bytes += status.st_blocks * 512
            if (used_bytes > max_bytes or number >= _MAX_DISKS) and path.stem not in self._pins:
                self._remove(path.stem)

    def _remove(self, key: str) -> None:
        for suffix in ("disk", "json", "owner"):
            (self._folder / f"{key}.{suffix}").unlink(missing_ok=True)
        self._owners.pop(key, None)


def _owner_of(disk: Path) -> str:
    owner = disk.with_suffix(".owner")
    return owner.read_text(errors="replace") if owner.exists() else ""
