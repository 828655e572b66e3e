"""Ranges and extents of a file, packed into arrays: a tuple for each would take six times more."""

import heapq
from array import array
from collections.abc import Iterable, Iterator, Mapping

from sandlot_shared.protocol.layers import Range

PAGE = 4096
MAX_RANGES = 65536
"""Beyond this many in a file, unchanged bytes are stored too, to keep its manifest small."""
ZEROS = -1
"""The chunk number of an extent that holds only zeros."""

Extent = tuple[int, int, int, int]
"""The offset in the file, the length, the chunk's number and the offset in the chunk."""


class Ranges:
    """Takes ranges that are sorted by offset, and merges those that are at most `gap` apart."""

    def __init__(self, ranges: Iterable[Range] = (), gap: int = 0) -> None:
        self._numbers = numbers = array("q")
        for offset, length in ranges:
            if length <= 0:
                continue
            if numbers and offset < numbers[-2]:
                raise ValueError("the ranges are not sorted")
            if numbers and offset <= numbers[-2] + numbers[-1] + gap:
                numbers[-1] = max(numbers[-1], offset + length - numbers[-2])
            else:
                numbers.extend((offset, length))

    def __iter__(self) -> Iterator[Range]:
        numbers = iter(self._numbers)
        return zip(numbers, numbers, strict=True)

    def __len__(self) -> int:
        return len(self._numbers) // 2

    def total_bytes(self) -> int:
        return sum(self._numbers[1::2])

    def union(self, other: Iterable[Range]) -> "Ranges":
        return Ranges(heapq.merge(self, other))

    def coarsened(self) -> "Ranges":
        ranges, gap = self, PAGE
        while len(ranges) > MAX_RANGES:
            ranges, gap = Ranges(ranges, gap), gap * 2
        return ranges


class Extents:
    """Sorted extents that do not overlap. One that continues the last is merged into it."""

    def __init__(self, extents: Iterable[Extent] = ()) -> None:
        self._numbers = array("q")
        for extent in extents:
            self.add(*extent)

    def add(self, offset: int, length: int, chunk: int, start: int) -> None:
        numbers = self._numbers
        if (
            numbers
            and numbers[-4] + numbers[-3] == offset
            and numbers[-2] == chunk
            and (chunk == ZEROS or numbers[-1] + numbers[-3] == start)
        ):
            numbers[-3] += length
        else:
            numbers.extend((offset, length, chunk, 0 if chunk == ZEROS else start))

    def __iter__(self) -> Iterator[Extent]:
        numbers = iter(self._numbers)
        return zip(numbers, numbers, numbers, numbers, strict=True)

    def __len__(self) -> int:
        return len(self._numbers) // 4

    def to_bytes(self) -> bytes:
        """Little-endian, as every supported host is."""
        return self._numbers.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Extents":
        extents = cls()
        extents._numbers.frombytes(data)
        return extents

    def outside(self, ranges: Ranges, file_length: int) -> Iterator[Extent]:
        """The parts of the extents that lie outside the ranges and before the file's end."""
        cuts = iter(ranges)
        last = (file_length, 0)
        cut, cut_length = next(cuts, last)
        for offset, length, chunk, start in self:
            position, end = offset, min(offset + length, file_length)
            while position < end:
                if cut + cut_length <= position:
                    cut, cut_length = next(cuts, last)
                elif cut <= position:
                    position = cut + cut_length
                else:
                    stop = min(cut, end)
                    yield position, stop - position, chunk, start + position - offset
                    position = stop

    def not_in(self, other: "Extents", numbers: Mapping[int, int]) -> Iterator[Extent]:
        """The extents whose bytes `other` does not have in the same place.

        `numbers` translates this one's chunk numbers to the other's, for the chunks that both have.
        """
        theirs = iter(other)
        their = next(theirs, None)
        for extent in self:
            offset, length, chunk, start = extent
            while their and their[0] + their[1] < offset + length:
                their = next(theirs, None)
            if not their or their[0] > offset:
                yield extent
            elif chunk == ZEROS:
                if their[2] != ZEROS:
                    yield extent
            elif (numbers.get(chunk), start - offset) != (their[2], their[3] - their[0]):
                yield extent
