"""Manages the layer cache: which layers it has, which are in use, and which to evict."""

import os
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sandlot_shared.protocol import layers
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.space import DiskSpace

MAX_LAYERS = 256
# A fetched layer is safe from eviction for this long, since the order to restore it is still on its
# way.
FETCHED_GRACE_S = 10
_DRAFT_PREFIX = "worker-"


@dataclass
class _Entry:
    # Changes when a fetch replaces the layer's folder.
    inode: int
    public: bool = False
    public_parent: str | None = None
    size_bytes: int = 0
    protected_until: float = 0


class LayerCacheManager:
    def __init__(self, layer_cache: layers.LayerCache, space: DiskSpace, cache_gib: float) -> None:
        self.layer_cache = layer_cache
        self._space = space
        self._cache_bytes = cache_gib * 1024**3
        self._entries: dict[str, _Entry] = {}
        self._pins: Counter[str] = Counter()
        self._unwanted: set[str] = set()
        self._drafts: set[Path] = set()

    def tenant_layers(self) -> list[str]:
        return [layer_id for layer_id, entry in self._scan().items() if not entry.public]

    def public_layers(self) -> set[str]:
        entries = self._scan()
        named = {entry.public_parent for entry in entries.values() if entry.public_parent}
        return named | {layer_id for layer_id, entry in entries.items() if entry.public}

    @contextmanager
    def pinned(self, *layer_ids: str) -> Iterator[None]:
        """Protects these layers from eviction during the block."""
        self._pins += Counter(layer_ids)
        try:
            yield
        finally:
            self._pins -= Counter(layer_ids)

    def touch(self, layer_id: str) -> None:
        with suppress(OSError):
            os.utime(self.layer_cache.folder(layer_id))

    def end_grace(self, layer_ids: Iterable[str]) -> None:
        """Layers that were made here need none of the grace period that fetched ones get."""
        entries = self._scan()
        for layer_id in entries.keys() & layer_ids:
            entries[layer_id].protected_until = 0

    def new_draft(self) -> Path:
        """Returns an unused path for a folder. Pass it to `remove_draft` when done."""
        draft = self.layer_cache.drafts / f"{_DRAFT_PREFIX}{secrets.token_hex(8)}"
        self._drafts.add(draft)
        return draft

    async def remove_draft(self, draft: Path) -> None:
        self._drafts.discard(draft)
        if draft.exists():
            await in_thread(shutil.rmtree, draft, ignore_errors=True)

    async def clear_abandoned_drafts(self) -> None:
        for draft in set(self.layer_cache.drafts.glob(f"{_DRAFT_PREFIX}*")) - self._drafts:
            await self.remove_draft(draft)

    async def evict(self, discard: Iterable[str]) -> None:
        """Removes `discard`, stored layers over the limits, and unused public layers."""
        entries = dict(self._scan())
        # A pinned layer is remembered, and removed by a later call.
        self._unwanted = self._unwanted.union(discard) & entries.keys()
        going = self._unwanted - self._pins.keys()
        going |= self._surplus({key: entries[key] for key in entries.keys() - going})
        going |= self._unneeded_public({key: entries[key] for key in entries.keys() - going})
        # There must be no await between reading the pins and these renames. Layers are moved before
        # they are deleted, so that the cache never has half of one. Tenants' layers go before the
        # public ones that they need.
        moved = []
        for layer_id in sorted(going, key=lambda layer_id: entries[layer_id].public):
            moved.append(self.new_draft())
            with suppress(FileNotFoundError):
                self.layer_cache.folder(layer_id).rename(moved[-1])
        self._unwanted -= going
        for draft in moved:
            await self.remove_draft(draft)

    def _surplus(self, entries: dict[str, _Entry]) -> set[str]:
        tenants = {layer_id: entry for layer_id, entry in entries.items() if not entry.public}
        total_bytes = sum(entry.size_bytes for entry in tenants.values())
        excess_bytes = max(total_bytes - self._cache_bytes, self._space.take_shortfall())
        surplus: set[str] = set()
        if excess_bytes <= 0 and len(tenants) <= MAX_LAYERS:
            return surplus
        for layer_id in sorted(tenants, key=self._last_use):
            if excess_bytes <= 0 and len(tenants) - len(surplus) <= MAX_LAYERS:
                break
            stored = (self.layer_cache.folder(layer_id) / layers.STORED_MARK).exists()
            if stored and not self._is_protected(layer_id):
                surplus.add(layer_id)
                excess_bytes -= tenants[layer_id].size_bytes
        return surplus

    def _unneeded_public(self, entries: dict[str, _Entry]) -> set[str]:
        unneeded = {key for key in entries if entries[key].public and not self._is_protected(key)}
        for layer_id in entries.keys() - unneeded:
            while (parent := entries[layer_id].public_parent) and parent in unneeded:
                unneeded.remove(parent)
                layer_id = parent
        return unneeded

    def _is_protected(self, layer_id: str) -> bool:
        return layer_id in self._pins or time.monotonic() < self._entries[layer_id].protected_until

    def _last_use(self, layer_id: str) -> float:
        try:
            return self.layer_cache.folder(layer_id).stat().st_mtime
        except FileNotFoundError:
            return 0

    def _scan(self) -> dict[str, _Entry]:
        """Lists the cache's folder, and reads the descriptions of new layers only."""
        known, self._entries = self._entries, {}
        with os.scandir(self.layer_cache.root) as folders:
            for folder in folders:
                entry = known.get(folder.name)
                if entry is None or entry.inode != folder.inode():
                    entry = self._read(folder.name, folder.inode())
                self._entries[folder.name] = entry
        return self._entries

    def _read(self, layer_id: str, inode: int) -> _Entry:
        entry = _Entry(inode, size_bytes=1, protected_until=time.monotonic() + FETCHED_GRACE_S)
        # A damaged layer is listed all the same, so that it can be discarded.
        with suppress(OSError, msgspec.DecodeError):
            description = self.layer_cache.describe(layer_id)
            entry.public = description.public
            entry.public_parent = description.parent if description.parent_is_public else None
            for file in self.layer_cache.folder(layer_id).iterdir():
                if (ranges := description.changed.get(file.name)) is None:
                    entry.size_bytes += file.stat().st_blocks * 512
                else:
                    entry.size_bytes += sum(length for _, length in ranges)
        return entry
