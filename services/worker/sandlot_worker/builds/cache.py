"""The build cache. Each entry belongs to one tenant, and the least recently used is evicted first.

An entry is a disk, the folder of an image's saved boot, or the digest that a tag last had.
"""

import asyncio
import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from sandlot_shared.runtime.files import publish_folder, reflink, sync_path
from sandlot_worker.builds.defaults import Defaults
from sandlot_worker.microvm.host.files import write_atomically

_FORMAT = 2
_MAX_ENTRIES = 1024
_KINDS = (".disk", ".boot", ".tag")


def key_of(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode((_FORMAT, facts))).hexdigest()


class StepCache:
    def __init__(self, folder: Path, max_bytes: float) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder = folder
        self._max_bytes = max_bytes
        self._pins = Counter[str]()
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._owners = {path.stem: _owner_of(path) for path in self._entries()}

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
        return self._use(f"{key}.disk")

    def boot(self, key: str) -> Path | None:
        return self._use(f"{key}.boot")

    def digest(self, key: str) -> str | None:
        path = self._use(f"{key}.tag")
        return path.read_text() if path else None

    def defaults(self, key: str) -> Defaults:
        return msgspec.json.decode((self._folder / f"{key}.json").read_bytes(), type=Defaults)

    def keep(
        self, tenant_id: str, key: str, disk: Path, draft: Path, defaults: Defaults | None = None
    ) -> None:
        """Adds a reflink of `disk`. `draft` is an unused path on the same datastore. Blocking."""
        (self._folder / f"{key}.owner").write_text(tenant_id)
        if defaults:
            (self._folder / f"{key}.json").write_bytes(msgspec.json.encode(defaults))
            sync_path(self._folder / f"{key}.json")
        reflink(disk, draft)
        sync_path(draft)
        draft.replace(self._folder / f"{key}.disk")
        self._owners[key] = tenant_id

    def keep_boot(self, tenant_id: str, key: str, draft: Path) -> None:
        """Moves the folder `draft` into the cache. Blocking."""
        (self._folder / f"{key}.owner").write_text(tenant_id)
        publish_folder(draft, self._folder / f"{key}.boot")
        self._owners[key] = tenant_id

    def keep_digest(self, tenant_id: str, key: str, digest: str) -> None:
        if self.digest(key) != digest:
            (self._folder / f"{key}.owner").write_text(tenant_id)
            write_atomically(self._folder / f"{key}.tag", digest.encode())
            self._owners[key] = tenant_id

    def tenants(self) -> list[str]:
        """The owners of its entries. The id is empty where that was not recorded."""
        return sorted(set(self._owners.copy().values()))  # `keep` runs in another thread.

    def erase(self, tenant_ids: Collection[str]) -> None:
        """A pinned entry stays, and goes with a later call."""
        for key, owner in self._owners.copy().items():
            if owner in tenant_ids and key not in self._pins:
                self.remove(key)

    def trim(self, max_bytes: float | None = None) -> None:
        """Evicts down to the limit. Shared blocks count once per disk, so the real use is less."""
        entries = sorted(self._entries(), key=lambda path: path.stat().st_mtime, reverse=True)
        used_bytes, max_bytes = 0, self._max_bytes if max_bytes is None else max_bytes
        for number, path in enumerate(entries):
            files = path.iterdir() if path.suffix == ".boot" else [path]
            used_bytes += sum(each.stat().st_blocks * 512 for each in files)
            if (used_bytes > max_bytes or number >= _MAX_ENTRIES) and path.stem not in self._pins:
                self.remove(path.stem)

    def remove(self, key: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._folder / f"{key}.boot")
        for suffix in ("disk", "tag", "json", "owner"):
            (self._folder / f"{key}.{suffix}").unlink(missing_ok=True)
        self._owners.pop(key, None)

    def _entries(self) -> list[Path]:
        return [path for path in self._folder.iterdir() if path.suffix in _KINDS]

    def _use(self, name: str) -> Path | None:
        try:
            os.utime(path := self._folder / name)
        except FileNotFoundError:
            return None
        return path


def _owner_of(entry: Path) -> str:
    owner = entry.with_suffix(".owner")
    return owner.read_text(errors="replace") if owner.exists() else ""
