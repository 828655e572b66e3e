"""File system calls for the VMs' disks: space accounting, trimming, and detecting lost writes."""

import ctypes
import errno
import fcntl
import os
import struct
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_BTRFS_IOC_FS_INFO = 0x8400941F
_FS_INFO = struct.Struct("=16x16s992x")
_FITRIM = 0xC0185879
_EVERYTHING = struct.pack("=QQQ", 0, 2**64 - 1, 0)
_SYNC_FILE_RANGE_WAIT_BEFORE = 1
_BEYOND_ANY_FILE = 2**62

_libc = ctypes.CDLL(None, use_errno=True)
_libc.sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint


def unwritten_bytes(folder: Path) -> int:
    """Writes that btrfs has accepted but still counts as free. ext4 and XFS count them as used."""
    return _allocated(folder, "data/bytes_may_use", "data/bytes_reserved")


def metadata_bytes(folder: Path) -> int:
    """The space that btrfs has allocated for metadata."""
    return _allocated(folder, "metadata/total_bytes")


def _allocated(folder: Path, *figures: str) -> int:
    """The sum of these btrfs allocation figures, or 0 on any other file system."""
    with _opened(folder) as fd:
        try:
            (fsid,) = _FS_INFO.unpack(fcntl.ioctl(fd, _BTRFS_IOC_FS_INFO, bytes(_FS_INFO.size)))
        except OSError as error:
            if error.errno == errno.ENOTTY:
                return 0
            raise
    allocation = Path(f"/sys/fs/btrfs/{uuid.UUID(bytes=fsid)}/allocation")
    return sum(int((allocation / name).read_text()) for name in figures)


def is_read_only(folder: Path) -> bool:
    return bool(os.statvfs(folder).f_flag & os.ST_RDONLY)


def commit(folder: Path) -> None:
    """Syncs the file system, since btrfs frees deleted files' blocks only then. Blocking."""
    with _opened(folder) as fd:
        _checked(_libc.syncfs(fd))


def trim(folder: Path) -> None:
    """Discards free blocks. On a loop device, that punches holes in the image. Blocking."""
    with _opened(folder) as fd:
        fcntl.ioctl(fd, _FITRIM, _EVERYTHING)


def check_writeback(fd: int) -> None:
    """Raises if the kernel has dropped pages of the file since `fd` was opened or last checked.

    A buffered write succeeds before it reaches the disk, and its writer learns of a failure only
    at its next fsync. Waiting for a range that has no pages gives the same answer with no I/O.
    """
    _checked(_libc.sync_file_range(fd, _BEYOND_ANY_FILE, 1, _SYNC_FILE_RANGE_WAIT_BEFORE))


def _checked(result: int) -> None:
    if result:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)
