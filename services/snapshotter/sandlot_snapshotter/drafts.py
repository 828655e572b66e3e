"""Builds a layer beside the layer cache and renames it into place. All of it blocks."""

import ctypes
import errno
import heapq
import os
import secrets
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import msgspec

from sandlot_shared.protocol.layers import DESCRIPTION_FILE, STORED_MARK, Description, LayerCache
from sandlot_shared.runtime.disk_space import require_room
from sandlot_shared.runtime.files import publish_folder, punch_hole, reflink, sync_path
from sandlot_snapshotter.extents import ZEROS, Extents, Ranges
from sandlot_snapshotter.manifest import Manifest, StoredFile

_DRAFT_PREFIX = "snapshotter-"
# Tells this process's drafts from those that a crash left.
_PROCESS_PREFIX = f"{_DRAFT_PREFIX}{secrets.token_hex(4)}-"
_SYNC_EVERY_BYTES = 16 * 2**20
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_libc = ctypes.CDLL(None, use_errno=True)


def clear_leftovers(layer_cache: LayerCache) -> None:
    for path in layer_cache.drafts.glob(f"{_DRAFT_PREFIX}*"):
        if not path.name.startswith(_PROCESS_PREFIX):
            shutil.rmtree(path, ignore_errors=True)


class Draft:
    def __init__(
        self, layer_cache: LayerCache, manifest: Manifest, public: bool, earlier: Manifest | None
    ) -> None:
        """`earlier` is of a layer in the cache, with which this one may share most of its bytes."""
        self._earlier = earlier
        self._layer_cache = layer_cache
        self._manifest = manifest
        self._public = public
        self._folder = layer_cache.drafts / f"{_PROCESS_PREFIX}{secrets.token_hex(8)}"
        self._descriptors: dict[str, int] = {}
        self._changed: dict[str, Ranges] = {}
        self._unsynced_bytes = 0
        self._syncing = threading.Lock()

    def begin(self, name: str) -> dict[int, Extents]:
        """Creates the file without its chunks' data, and returns the extents that each chunk fills.

        Raises `FileNotFoundError` if a layer that it builds on has been evicted.
        """
        self._folder.mkdir(0o700, exist_ok=True)
        file, path = self._manifest.files[name], self._folder / name
        extents = Extents.from_bytes(file.extents)
        if file.base_length:
            self._changed[name] = Ranges(extent[:2] for extent in extents)
        present = self._layer_cache.folder(self._manifest.id) / name
        if present.exists():
            # Reuse the cached file, so that a VM booted from it keeps sharing its blocks.
            reflink(present, path)
            self._note_cut(name, file, file.length)
            return {}
        if self._earlier and (rest := self._difference(name, self._earlier)) is not None:
            reflink(self._layer_cache.folder(self._earlier.id) / name, path)
            fd = self._open(name)
            self._note_cut(name, file, file.length)
            extents = rest
        else:
            if file.base_length and self._manifest.base:
                reflink(self._layer_cache.folder(self._manifest.base) / name, path)
            fd = self._open(name)
            self._note_cut(name, file, os.fstat(fd).st_size)
            os.ftruncate(fd, file.base_length)
        os.ftruncate(fd, file.length)
        by_chunk = defaultdict[int, Extents](Extents)
        for offset, length, number, start in extents:
            if number == ZEROS:
                punch_hole(fd, offset, length)
            else:
                by_chunk[number].add(offset, length, number, start)
        return by_chunk

    def fill(self, name: str, extents: Extents, content: bytes) -> None:
        # Check the disk under the datastore too, since the datastore may be a sparse image on it.
        require_room(len(content), self._folder, self._layer_cache.root.parent.parent)
        for offset, length, _, start in extents:
            rest = memoryview(content)[start : start + length]
            while rest:
                written = os.pwrite(self._descriptors[name], rest, offset)
                rest, offset = rest[written:], offset + written
        # Sync while the other chunks arrive, so that `publish` has little left to wait for.
        self._unsynced_bytes += len(content)
        if self._unsynced_bytes >= _SYNC_EVERY_BYTES and self._syncing.acquire(blocking=False):
            self._unsynced_bytes = 0
            try:
                os.fdatasync(self._descriptors[name])
            finally:
                self._syncing.release()

    def publish(self, names: Iterable[str]) -> None:
        manifest, final = self._manifest, self._layer_cache.folder(self._manifest.id)
        self._close()
        description = Description(
            id=manifest.id,
            public=self._public,
            parent=manifest.base,
            parent_is_public=manifest.base is not None,
            changed={name: list(ranges) for name, ranges in self._changed.items()},
            size=manifest.size,
            platform=manifest.platform,
        )
        (self._folder / DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))
        (self._folder / STORED_MARK).touch()
        try:
            publish_folder(self._folder, final)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            if not all((final / name).exists() for name in names):
                _exchange(self._folder, final)
                sync_path(final.parent)

    def discard(self) -> None:
        self._close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _difference(self, name: str, earlier: Manifest) -> Extents | None:
        """The extents that turn the earlier layer's file into this one's. None if none can."""
        file, old = self._manifest.files[name], earlier.files.get(name)
        if not (old and (self._layer_cache.folder(earlier.id) / name).exists()):
            return None
        if (earlier.base, old.base_length) != (self._manifest.base, file.base_length):
            return None
        extents, old_extents = Extents.from_bytes(file.extents), Extents.from_bytes(old.extents)
        covered = Ranges(extent[:2] for extent in extents)
        gone = Extents((*each[:2], ZEROS, 0) for each in old_extents.outside(covered, file.length))
        if any(offset < file.base_length for offset, *_ in gone):
            return None  # The earlier layer hides bytes of the base that this one shows.
        old_numbers = {chunk: number for number, chunk in enumerate(old.chunks)}
        numbers = {
            n: old_numbers[each] for n, each in enumerate(file.chunks) if each in old_numbers
        }
        return Extents(heapq.merge(gone, extents.not_in(old_extents, numbers)))

    def _open(self, name: str) -> int:
        self._descriptors[name] = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT, 0o600)
        return self._descriptors[name]

    def _note_cut(self, name: str, file: StoredFile, base_size: int) -> None:
        """A file that shrank and grew again differs from the base where it was cut."""
        if file.base_length:
            cut = (file.base_length, min(base_size, file.length) - file.base_length)
            self._changed[name] = self._changed[name].union([cut])

    def _close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _exchange(one: Path, other: Path) -> None:
    """Swaps two folders atomically, so that the worker never finds the layer missing."""
    _check(_libc.renameat2(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE))


def _check(result: int) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
