"""Finds the pages that a process has written, and saves those that differ. Blocking."""

import errno
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from sandlot_shared.protocol.layers import Range
from sandlot_shared.runtime.processes import stat_fields
from sandlot_worker.microvm.host.extents import coalesced

_PAGE = mmap.PAGESIZE
_PIECE_BYTES = 1024 * 1024
_ENTRY_BYTES = 8
_ENTRIES_PER_READ = 32 * 1024
_FLAGS_BYTE = 7 if sys.byteorder == "little" else 0
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20
_IS_PRIVATE = bytes(
    bool(flags & _SWAPPED or flags & (_PRESENT | _OF_FILE) == _PRESENT) for flags in range(256)
)


def private_mapping(pid: int, size_bytes: int) -> int | None:
    """The address at which the process maps an unnamed file of this size privately."""
    maps = Path(f"/proc/{pid}/maps").read_bytes()
    for start, end in re.findall(rb"^(\w+)-(\w+) rw-p 0+ .*\(deleted\)$", maps, re.MULTILINE):
        if int(end, 16) - int(start, 16) == size_bytes:
            return int(start, 16)
    return None


def written_pages(pid: int, address: int, size_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yields the pages of a private mapping that were copied on write, with their offsets."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, length in _written_ranges(pid, address, size_bytes):
            for offset in range(start, start + length, _PIECE_BYTES):
                wanted = min(_PIECE_BYTES, start + length - offset)
                yield offset, _read_exactly(memory.fileno(), wanted, address + offset)


def write_differences(
    pieces: Iterable[tuple[int, bytes]], target: Path, original: Path | None
) -> list[Range]:
    """Write the pages that differ from `original`, or from zero, into its copy `target`."""
    changed: list[Range] = []
    with ExitStack() as files:
        copy = files.enter_context(target.open("r+b", buffering=0)).fileno()
        old = files.enter_context(original.open("rb", buffering=0)).fileno() if original else None
        for offset, data in pieces:
            before = bytes(len(data)) if old is None else _read_exactly(old, len(data), offset)
            if data == before:
                continue
            differing = coalesced(
                (at, _PAGE)
                for at in range(0, len(data), _PAGE)
                if data[at : at + _PAGE] != before[at : at + _PAGE]
            )
            for at, length in differing:
                if os.pwrite(copy, memoryview(data)[at : at + length], offset + at) < length:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                changed.append((offset + at, length))
    return coalesced(changed)


def own_memory_bytes(pid: int) -> int:
    """The process's memory that no file on disk backs. 0 if it is gone."""
    return _status_bytes(pid, b"RssAnon|RssShmem|VmSwap")


def resident_bytes(pid: int) -> int:
    return _status_bytes(pid, b"VmRSS|VmSwap")


def faulted_bytes(pid: int) -> int:
    """A page for each of the process's faults, which counts those that it has since given back."""
    fields = stat_fields(pid)
    return (int(fields[7]) + int(fields[9])) * _PAGE


def _status_bytes(pid: int, names: bytes) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return sum(map(int, re.findall(rb"^(?:%b):\s*(\d+) kB" % names, status, re.MULTILINE))) * 1024


def _written_ranges(pid: int, address: int, size_bytes: int) -> Iterator[Range]:
    """Scans the pagemap in bulk. A Python loop over pages would make large guests slow to save."""
    pages = size_bytes // _PAGE
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for first in range(0, pages, _ENTRIES_PER_READ):
            wanted = min(_ENTRIES_PER_READ, pages - first) * _ENTRY_BYTES
            position = (address // _PAGE + first) * _ENTRY_BYTES
            entries = _read_exactly(pagemap.fileno(), wanted, position)
            marks = entries[_FLAGS_BYTE::_ENTRY_BYTES].translate(_IS_PRIVATE) + b"\0"
            end = 0
            while (start := marks.find(1, end)) >= 0:
                end = marks.find(0, start)
                yield (first + start) * _PAGE, (end - start) * _PAGE


def _read_exactly(fd: int, length: int, offset: int) -> bytes:
    """Raises on a short read. A dead process's files read as empty, which is not "unchanged"."""
    data = os.pread(fd, length, offset)
    if len(data) < length:
        raise OSError(errno.EIO, "the memory ended early")
    return data
