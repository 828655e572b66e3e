"""Unnamed reflinks, sparse copies and sealed memory files. All functions are blocking."""

import fcntl
import os
from collections.abc import Iterable
from pathlib import Path

from sandlot_shared.protocol.layers import Range
from sandlot_shared.runtime.files import data_chunks, data_spans, punch_hole, share_extents

_ALL_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL


def unnamed_reflink(source: Path, folder: Path) -> int:
    """A copy that vanishes with its last descriptor. Any holder may reopen it through /proc."""
    fd = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_EXCL)
    try:
        os.fchmod(fd, 0o666)
        with source.open("rb") as original:
            share_extents(original.fileno(), fd)
    except BaseException:
        os.close(fd)
        raise
    return fd


def copy_sparse(source: Path, target: Path) -> None:
    with target.open("xb") as copy:
        _copy_data(source, copy.fileno())


def data_within(path: Path, ranges: Iterable[Range]) -> list[Range]:
    """The parts of the ranges that are in the file, and are no holes."""
    with path.open("rb") as file:
        size_bytes = os.fstat(file.fileno()).st_size
        return [
            (start, end - start)
            for offset, length in ranges
            for start, end in data_spans(file.fileno(), offset, min(offset + length, size_bytes))
        ]


def punch_holes(path: Path, holes: Iterable[Range]) -> None:
    with path.open("r+b") as file:
        for offset, length in holes:
            punch_hole(file.fileno(), offset, length)


def load_sealed(source: Path, name: str) -> int:
    """A copy in memory that nobody can change, not even through a writable descriptor."""
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        _copy_data(source, fd)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _ALL_SEALS)
    except BaseException:
        os.close(fd)
        raise
    return fd


def is_sealed(fd: int) -> bool:
    try:
        return bool(fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_WRITE)
    except OSError:
        return False  # Only a file in memory can have seals.


def bounded_memory_file(name: str, size_bytes: int) -> int:
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size_bytes)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)
    return fd


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    draft.write_bytes(data)
    draft.replace(path)


def _copy_data(source: Path, target_fd: int) -> None:
    with source.open("rb") as original, open(target_fd, "wb", closefd=False) as copy:
        copy.truncate(os.fstat(original.fileno()).st_size)
        for offset, data in data_chunks(original.fileno()):
            copy.seek(offset)
            copy.write(data)
