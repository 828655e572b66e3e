"""Leaves a guest's free memory and its deleted files out of a capture, by punching holes there.

The guest runs on between its answer and the pause, so neither kind is taken from the answer alone:

- For memory, the answer only says where the kernel's descriptors are. Which pages are free is read
  from the saved memory itself.
- For the disk, a reflink is made before the question. A block that was free in the answer, and that
  has not been written since that reflink, holds nothing that the guest has put there since. This
  needs no discards, which Firecracker's disk lacks.

Only the capture's files change. A guest that is paused, slow or too old to answer is saved whole.
"""

import asyncio
import heapq
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import structlog

from sandlot_guest.protocol import PAGE_BYTES
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.protocol.layers import DISK_FILE, MEMORY_FILE, Range
from sandlot_shared.runtime.files import reflink, sync_path
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.agent.unused import Unused
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.extents import changed_ranges, coalesced, outside
from sandlot_worker.microvm.host.files import data_within, punch_holes
from sandlot_worker.microvm.layers.free_pages import free_pages
from sandlot_worker.microvm.machine import Machine

_EARLIER_DISK_FILE = "earlier-disk"
_ANSWER_TIMEOUT_S = 3
# ext4 reads a bitmap for each such group of blocks that it is asked about.
_GROUP_BYTES = 128 * 1024**2
_MAX_GROUPS = 8192
# Less than this is quicker to store than to leave out.
_WORTHWHILE_BYTES = 1024**2
_MAX_HOLES = 16384

log = structlog.get_logger()


async def find_unused(machine: Machine, draft: Path, drive: int | None = None) -> Unused | None:
    """Asks a running guest, before it is paused. Call `trim` with the result.

    `drive` is the number of a spare drive to ask about, in place of the root disk.
    """
    if machine.paused or not machine.has_vm:
        return None
    earlier, own = draft / _EARLIER_DISK_FILE, machine.resources
    await in_thread(reflink, own.files.disk if drive is None else own.drives[drive].file, earlier)
    spans = await in_thread(_spans_with_data, earlier)
    try:
        async with asyncio.timeout(_ANSWER_TIMEOUT_S):
            return await machine.agent.find_unused(spans, drive)
    except (TimeoutError, AgentDisconnected, RequestError) as error:
        log.info("a capture is not trimmed", sandbox=machine.sandbox_id, why=repr(error))
        await in_thread(earlier.unlink)
        return None


def trim(draft: Path, unused: Unused | None, changed_memory: list[Range]) -> list[Range]:
    """Trims the saved files, and returns `changed_memory` with the new holes. Blocking."""
    if unused is None:
        return changed_memory
    disk, earlier, memory = draft / DISK_FILE, draft / _EARLIER_DISK_FILE, draft / MEMORY_FILE
    if deleted := data_within(disk, coalesced(sorted(_whole_pages(unused.free_blocks)))):
        _punch(disk, outside(deleted, changed_ranges(disk, earlier)))
    earlier.unlink()
    if not memory.exists():
        return changed_memory
    with memory.open("rb") as file:
        free = coalesced(free_pages(file.fileno(), unused.page_descriptors, changed_memory))
    return coalesced(heapq.merge(changed_memory, _punch(memory, data_within(memory, free))))


def _spans_with_data(disk: Path) -> list[Range]:
    amounts = Counter[int]()
    for start, length in data_within(disk, [(0, disk.stat().st_size)]):
        for group in range(start - start % _GROUP_BYTES, start + length, _GROUP_BYTES):
            amounts[group] += min(start + length, group + _GROUP_BYTES) - max(start, group)
    fullest = [group for group, n in amounts.most_common(_MAX_GROUPS) if n >= _WORTHWHILE_BYTES]
    return coalesced((group, _GROUP_BYTES) for group in sorted(fullest))


def _whole_pages(ranges: Iterable[Range]) -> Iterable[Range]:
    """A file system with smaller blocks can have a free range that begins or ends within a page."""
    for start, length in ranges:
        first, end = start + -start % PAGE_BYTES, start + length - (start + length) % PAGE_BYTES
        if first < end:
            yield first, end - first


def _punch(file: Path, ranges: list[Range]) -> list[Range]:
    """Returns the ranges that have become holes."""
    holes = sorted(heapq.nlargest(_MAX_HOLES, ranges, key=lambda each: each[1]))
    if sum(length for _, length in holes) < _WORTHWHILE_BYTES:
        return []
    # btrfs would write out each range's dirty pages on their own before it punches that range.
    sync_path(file)
    punch_holes(file, holes)
    return holes
