"""Decides what of a file to store, and packs that into chunks. All of it blocks."""

import heapq
import os
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from sandlot_snapshotter.cached_layer import allocated_bytes, next_data
from sandlot_snapshotter.extents import MAX_RANGES, PAGE, ZEROS, Extents, Ranges
from sandlot_snapshotter.manifest import CHUNK_BYTES, Chunk, StoredFile

_READ_BYTES = 512 * 1024
_SCAN_BYTES_PER_STEP = 32 * 2**20
_MAX_EXTENTS = 2 * MAX_RANGES
_ZERO_PAGE = bytes(PAGE)


class FilePacker:
    """Lays a file's changed ranges over what it inherits from its parent."""

    def __init__(self, fd: int, changed: Ranges | None, parent: StoredFile, lost: set[Chunk]):
        self._fd = fd
        self._length = os.fstat(fd).st_size
        if changed is None:
            changed, parent = Ranges([(0, self._length)]), StoredFile(length=0)
        self._base_length = min(parent.base_length, self._length)
        self._inherited, self._ranges = _inherit(parent, changed, lost, self._length)
        self._own = Extents()
        self._chunks = dict(enumerate(parent.chunks))
        self._first_number = len(parent.chunks)
        self._hole_at = 0
        self.scanned_bytes = 0
        self.expected_bytes = min(self._ranges.total_bytes(), allocated_bytes(fd))

    def steps(self) -> Iterator[tuple[int, bytearray] | None]:
        """Yields each chunk's number and content.

        During a long run of zeros it yields None now and then, so that no single step takes long.
        """
        content, number, paused_at = bytearray(), self._first_number, 0
        for offset, length in self._ranges:
            end = offset + length
            while offset < end:
                may_split, until = len(self._own) < _MAX_EXTENTS, end
                if length > _READ_BYTES:
                    offset = self._skip_hole(offset, end)
                    if may_split and offset < end:
                        until = min(end, self._next_hole(offset))
                wanted = min(until - offset, _READ_BYTES, CHUNK_BYTES - len(content))
                data = os.pread(self._fd, wanted, offset)
                if len(data) != wanted:
                    raise ValueError("a layer's file shrank while it was read")
                for start, stop, is_zero in _runs(data, may_split):
                    if is_zero:
                        self._add_zeros(offset + start, offset + stop)
                    else:
                        self._own.add(offset + start, stop - start, number, len(content))
                        content += memoryview(data)[start:stop]
                offset += wanted
                self.scanned_bytes += wanted
                if len(content) == CHUNK_BYTES:
                    yield number, content
                    content, number, paused_at = bytearray(), number + 1, self.scanned_bytes
                elif self.scanned_bytes - paused_at > _SCAN_BYTES_PER_STEP:
                    yield None
                    paused_at = self.scanned_bytes
        if content:
            yield number, content

    def note_stored(self, number: int, chunk: Chunk) -> None:
        self._chunks[number] = chunk

    def finish(self) -> StoredFile:
        numbers: dict[Chunk, int] = {}
        extents = Extents()
        for offset, length, number, start in heapq.merge(self._inherited, self._own):
            if number != ZEROS:
                number = numbers.setdefault(self._chunks[number], len(numbers))
            extents.add(offset, length, number, start)
        return StoredFile(
            length=self._length,
            base_length=self._base_length,
            chunks=list(numbers),
            extents=extents.to_bytes(),
        )

    def _skip_hole(self, offset: int, end: int) -> int:
        data_at = next_data(self._fd, offset)
        stop = end if data_at is None else min(data_at, end)
        self._add_zeros(offset, stop)
        return stop

    def _next_hole(self, offset: int) -> int:
        """The next hole's offset. Cached, because each search walks the file's extents."""
        if offset >= self._hole_at:
            self._hole_at = os.lseek(self._fd, offset, os.SEEK_HOLE)
        return self._hole_at

    def _add_zeros(self, offset: int, end: int) -> None:
        """Zeros need an extent only where they hide the base."""
        if (length := min(end, self._base_length) - offset) > 0:
            self._own.add(offset, length, ZEROS, 0)


def _inherit(
    parent: StoredFile, changed: Ranges, lost: set[Chunk], length: int
) -> tuple[Extents, Ranges]:
    """The parent's extents that stay, and the ranges to read from the file."""
    left = Extents(Extents.from_bytes(parent.extents).outside(changed, length))
    if len(left) > _MAX_EXTENTS:
        return Extents(), changed.union(extent[:2] for extent in left).coarsened()
    live: Counter[int] = Counter()
    for _, extent_length, number, _ in left:
        live[number] += extent_length
    # Every chunk that stays is at least half live, so a layer holds at most twice its own bytes.
    dropped = {
        number
        for number, chunk in enumerate(parent.chunks)
        if chunk in lost or 2 * live[number] < chunk.size
    }
    if not dropped:
        return left, changed
    kept = Extents(extent for extent in left if extent[2] not in dropped)
    return kept, changed.union(extent[:2] for extent in left if extent[2] in dropped)


def _runs(data: bytes, may_split: bool) -> Iterator[tuple[int, int, bool]]:
    """The start and the stop of each run of pages, and whether they are all zero."""
    pages = [
        data.startswith(_ZERO_PAGE[: len(data) - start], start)
        for start in range(0, len(data), PAGE)
    ]
    if not may_split and not all(pages):
        pages = [False] * len(pages)
    start = 0
    for is_zero, run in groupby(pages):
        stop = min(start + PAGE * len(list(run)), len(data))
        yield start, stop, is_zero
        start = stop
