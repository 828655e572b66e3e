"""Reads from a guest's saved memory which of its pages were free. Blocking.

Linux keeps free pages in aligned blocks of 2**order pages, and marks the descriptor of each block's
first page. It sets that mark after the last use of the pages, and clears it before the next. So
the marks are true wherever the CPUs were stopped.

The guest is not trusted, but one that lies here only loses its own memory.
"""

import os
from collections.abc import Iterable, Iterator

from sandlot_guest.protocol import DESCRIPTOR_BYTES, PAGE_BYTES, SECTION_BYTES
from sandlot_shared.protocol.layers import Range
from sandlot_worker.agent.unused import PageDescriptors

_MAX_ORDER = 10
# No free block crosses the edge of a group.
_GROUP_BYTES = PAGE_BYTES << _MAX_ORDER
_GROUP_DESCRIPTOR_BYTES = DESCRIPTOR_BYTES << _MAX_ORDER
# Both VMMs keep these addresses of an x86-64 guest for devices, and save its memory without them.
_GAP_START, _GAP_END = 3 * 1024**3, 4 * 1024**3


def free_pages(fd: int, descriptors: PageDescriptors, changed: list[Range]) -> Iterator[Range]:
    """The free ranges of the memory file, in order.

    A search of all descriptors would make a large guest slow to save. So it leaves out the groups
    of which neither a page nor a descriptor has `changed`.
    """
    size_bytes = os.fstat(fd).st_size
    if not size_bytes - _GROUP_BYTES < _offset(descriptors.memory_end) <= size_bytes:
        return
    changed_groups = _touched(changed, _GROUP_BYTES)
    changed_descriptors = _touched(changed, _GROUP_DESCRIPTOR_BYTES)
    tables = {_offset(start): _offset(at) for start, at in descriptors.sections.items()}
    for group in range(0, size_bytes, _GROUP_BYTES):
        within = group % SECTION_BYTES
        at = tables.get(group - within, size_bytes) + within // PAGE_BYTES * DESCRIPTOR_BYTES
        has_changed = group in changed_groups or at in changed_descriptors
        if has_changed and at + _GROUP_DESCRIPTOR_BYTES <= size_bytes:
            content = os.pread(fd, _GROUP_DESCRIPTOR_BYTES, at)
            for first, count in _free_blocks(content, descriptors):
                yield group + first * PAGE_BYTES, count * PAGE_BYTES


def _free_blocks(content: bytes, descriptors: PageDescriptors) -> Iterator[tuple[int, int]]:
    """The first page and the number of pages of each free block in one group."""
    words, stride = memoryview(content).cast("i"), DESCRIPTOR_BYTES // 4
    types, orders, references = (
        words[at // 4 :: stride].tolist()
        for at in (descriptors.type_at, descriptors.order_at, descriptors.references_at)
    )
    types.append(descriptors.free_type)
    page = 0
    while (page := types.index(descriptors.free_type, page)) < len(orders):
        count = 1 << orders[page] if 0 <= orders[page] <= _MAX_ORDER else 0
        # A CPU may have stopped between the writes of the mark and of the order. Pages that are in
        # use have references, which shows an order that is still wrong.
        if count and page % count == 0 and not any(references[page : page + count]):
            yield page, count
            page += count
        else:
            page += 1


def _offset(address: int) -> int:
    return address - (_GAP_END - _GAP_START) if address >= _GAP_END else address


def _touched(ranges: Iterable[Range], unit: int) -> set[int]:
    """The starts of the units that the ranges overlap."""
    return {
        at for start, length in ranges for at in range(start - start % unit, start + length, unit)
    }
