"""Reflinks, sparse reads and durable folders. All of it blocks."""

import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_FICLONE = 0x40049409
_CHUNK_BYTES = 1024 * 1024


def reflink(source: Path, target: Path) -> None:
    with source.open("rb") as original, target.open("xb") as copy:
        share_extents(original.fileno(), copy.fileno())


def share_extents(source_fd: int, target_fd: int) -> None:
    fcntl.ioctl(target_fd, _FICLONE, source_fd)


def data_chunks(fd: int) -> Iterator[tuple[int, bytes]]:
    """The file's contents with their offsets, without its holes."""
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
    """Make the files read-only and durable first, so that `final` is whole even after a crash."""
    for path in draft.iterdir():
        path.chmod(0o444)
        sync_path(path)
    sync_path(draft)
    draft.rename(final)
    sync_path(final.parent)


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
