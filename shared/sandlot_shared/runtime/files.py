"""Reflinks, sparse reads and durable folders. Every function here blocks."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

_FICLONE, _FICLONERANGE = 0x40049409, 0x4020940D
_CHUNK_BYTES = 1024 * 1024


def reflink(source: Path, target: Path) -> None:
    with source.open("rb") as original, target.open("xb") as copy:
        share_extents(original.fileno(), copy.fileno())


def share_extents(source_fd: int, target_fd: int) -> None:
    fcntl.ioctl(target_fd, _FICLONE, source_fd)


def share_range(source_fd: int, offset: int, size_bytes: int, target_fd: int, at: int) -> None:
    """Reflinks a part of a file into another. All three numbers are multiples of the block size."""
    fcntl.ioctl(target_fd, _FICLONERANGE, struct.pack("qQQQ", source_fd, offset, size_bytes, at))


def data_chunks(fd: int) -> Iterator[tuple[int, bytes]]:
    """Yields the file's data with its offsets, and skips its holes."""
    offset = 0
    while True:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, offset, os.SEEK_HOLE)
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
