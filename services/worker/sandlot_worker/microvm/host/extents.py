"""Finds where a reflink differs from its original, by comparing their physical extents."""

import fcntl
import math
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sandlot_shared.protocol.layers import Range

_FIEMAP = 0xC020660B
_HEAD = struct.Struct("=QQIII4x")
_EXTENT = struct.Struct("=QQQ16xI12x")
_EXTENTS_PER_CALL = 2048
_SYNC = 0x1
_LAST, _ENCODED, _UNWRITTEN, _MERGED, _SHARED = 0x1, 0x8, 0x800, 0x1000, 0x2000


class _Extent(NamedTuple):
    start: int
    end: int
    # Identifies the physical location. Overlapping extents of two files with equal places hold the
    # same bytes.
    place: object


def coalesced(ranges: Iterable[Range]) -> list[Range]:
    """Joins sorted ranges that touch or overlap."""
    joined: list[Range] = []
    for offset, length in ranges:
        if joined and sum(joined[-1]) >= offset:
            start, known = joined[-1]
            joined[-1] = (start, max(known, offset + length - start))
        else:
            joined.append((offset, length))
    return joined


def outside(ranges: Iterable[Range], others: Iterable[Range]) -> list[Range]:
    """The parts of `ranges` that are in none of `others`. Each is sorted, and has no overlaps."""
    left: list[Range] = []
    cuts = iter(others)
    cut = next(cuts, None)
    for start, length in ranges:
        at, end = start, start + length
        while cut and cut[0] < end:
            if cut[0] > at:
                left.append((at, cut[0] - at))
            at = max(at, sum(cut))
            if at > end:
                break
            cut = next(cuts, None)
        if at < end:
            left.append((at, end - at))
    return left


def changed_ranges(copy: Path, original: Path) -> list[Range]:
    """The ranges that differ, punched holes included. Neither file may change. Blocking."""
    return coalesced(_differences(_extents(copy), _extents(original), copy.stat().st_size))


def _differences(ours: Iterator[_Extent], theirs: Iterator[_Extent], size: int) -> Iterator[Range]:
    final_hole = _Extent(size, size, None)
    one, other = next(ours, final_hole), next(theirs, final_hole)
    offset = 0
    while offset < size:
        if one.end <= offset:
            one = next(ours, final_hole)
        if other.end <= offset:
            other = next(theirs, final_hole)
        (our_place, our_end), (their_place, their_end) = _at(one, offset), _at(other, offset)
        end = min(our_end, their_end, size)
        if our_place != their_place:
            yield offset, end - offset
        offset = end


def _at(next_extent: _Extent, offset: int) -> tuple[object, int]:
    """The place at an offset (None in a hole), and the offset at which that place ends."""
    if offset < next_extent.start:
        return None, next_extent.start
    return next_extent.place, next_extent.end


def _extents(path: Path) -> Iterator[_Extent]:
    buffer = bytearray(_HEAD.size + _EXTENTS_PER_CALL * _EXTENT.size)
    offset = 0
    with path.open("rb") as file:
        while True:
            _HEAD.pack_into(buffer, 0, offset, 2**63 - 1 - offset, _SYNC, 0, _EXTENTS_PER_CALL)
            fcntl.ioctl(file, _FIEMAP, buffer)
            count = _HEAD.unpack_from(buffer)[3]
            found = buffer[_HEAD.size : _HEAD.size + count * _EXTENT.size]
            for start, physical, length, flags in _EXTENT.iter_unpack(found):
                offset = start + length
                if not flags & _UNWRITTEN:
                    yield _Extent(start, offset, _place(start, physical, flags))
            if count < _EXTENTS_PER_CALL:
                return


def _place(start: int, physical: int, flags: int) -> object:
    unusual = flags & ~(_LAST | _MERGED | _SHARED)
    if not unusual:
        return physical - start
    # A compressed extent's addresses do not advance with the file's offsets. An inline extent has
    # no address, so it gets NaN, which equals nothing.
    return (physical, start) if unusual == _ENCODED else math.nan
