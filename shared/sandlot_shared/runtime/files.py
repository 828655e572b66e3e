"""Reflinks, sparse reads and durable folders. Every function here blocks."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

_FICLONE, _FICLONERANGE = 0x40049409, 0x4020940D
_PUNCH_HOLE_KEEPING_SIZE = 3
_CHUNK_BYTES = 1024 * 1024

_libc = ctypes.CDLL(None, use_errno=True)


def reflink(source: Path, target: Path) -> None:
    with source.open("rb") as original, target.open("xb") as copy:
        share_extents(original.fileno(), copy.fileno())


def share_extents(source_fd: int, target_fd: int) -> None:
    fcntl.ioctl(target_fd, _FICLONE, source_fd)


def share_range(source_fd: int, offset: int, size_bytes: int, target_fd: int, at: int) -> None:
    """Reflinks a part of a file into another. All three numbers are multiples of the block size."""
    fcntl.ioctl(target_fd, _FICLONERANGE, struct.pack("qQQQ", source_fd, offset, size_bytes, at))


def punch_hole(fd: int, offset: int, size_bytes: int) -> None:
    if _libc.fallocate(fd, _PUNCH_HOLE_KEEPING_SIZE, *map(ctypes.c_int64, (offset, size_bytes))):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def data_spans(fd: int, begin: int = 0, until: int = sys.maxsize) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each part between these offsets that is no hole."""
    end = begin
    while end < until:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if start >= until:
            return
        yield start, (end := min(os.lseek(fd, start, os.SEEK_HOLE), until))


def data_chunks(fd: int) -> Iterator[tuple[int, bytes]]:
    """Yields the file's data with its offsets, and skips its holes."""
    for start, end in data_spans(fd):
        offset = start
        while offset < end:
            data = os.pread(fd, min(_CHUNK_BYTES, end - offset), offset)
            if not data:
                return
            yield offset, data
            offset += len(data)


def publish_folder(draft: Path, final: Path) -> None:
    """Renames `draft` to `final`.

    Its files are first made read-only and synced, so `final` is complete even after a crash.
    """
    for path in draft.iterdir():
        path.chmod(0o444)
        sync_path(path)
    sync_path(draft)
    draft.rename(final)
    sync_path(final.parent)


def restrict(folder: Path, most: int) -> None:
    """Removes the permission bits beyond `most` from a folder that someone else may have made.

    A sticky folder, such as /tmp, is meant to be shared and stays as it is.
    """
    mode = stat.S_IMODE(folder.stat().st_mode)
    if (excess := mode & 0o777 & ~most) and not mode & stat.S_ISVTX:
        folder.chmod(mode & ~excess)


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
