"""Edits the files of the guest's system that the agent adds to."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

_MAX_BYTES = 4 * 1024 * 1024


def edit(path: bytes, change: Callable[[bytes], bytes]) -> None:
    """Replaces a file with what `change` makes of its content. A missing file counts as empty.

    It follows symlinks and keeps the owner and the mode. Errors leave the file as it was, because a
    full or read-only disk must not fail a start.
    """
    parent, name = os.path.split(os.path.realpath(path))
    with suppress(OSError):
        # Both steps use one descriptor, so a user who swaps a folder cannot have root read one file
        # and replace another.
        folder = os.open(parent, os.O_PATH | os.O_DIRECTORY)
        try:
            old, like = _read(folder, name)
            if (new := change(old)) != old:
                _replace(folder, name, new, like)
        finally:
            os.close(folder)


def appended(text: bytes, lines: bytes) -> bytes:
    return text + (b"\n" if lines and text[-1:] not in b"\n" else b"") + lines


def version(path: bytes) -> object:
    """A value that changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _read(folder: int, name: bytes) -> tuple[bytes, os.stat_result | None]:
    try:
        fd = os.open(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
    except FileNotFoundError:
        return b"", None
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
            raise OSError
        return os.read(fd, status.st_size), status
    finally:
        os.close(fd)


def _replace(folder: int, name: bytes, content: bytes, like: os.stat_result | None) -> None:
    draft = b".sandlot-" + name
    with suppress(FileNotFoundError):
        os.unlink(draft, dir_fd=folder)
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
    try:
        with open(fd, "wb") as file:
            file.write(content)
            if like:
                os.fchown(fd, like.st_uid, like.st_gid)
                os.fchmod(fd, like.st_mode & 0o777)
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(draft, dir_fd=folder)
        raise
