"""Writes one file. An existing file changes only once all of the new content has arrived."""

import errno
import fcntl
import os
import stat
from contextlib import suppress

from sandlot_guest import linux, protocol
from sandlot_guest.connection import Connection, Exchange
from sandlot_guest.errors import INVALID_REQUEST, RequestError, error_for, printable
from sandlot_guest.files.durability import Commit, sync_file, sync_paths
from sandlot_guest.files.location import Location
from sandlot_guest.files.metadata import replace_metadata

_NEW_FILE_MODE = 0o644
_COPY_BYTES = 1024 * 1024
# Linux drops this attribute when a file is written to, so it is not carried over.
_CAPABILITY = "security.capability"


class Upload(Exchange):
    """Writes to a temporary file, the draft, and moves that into place at the end of the upload.

    The draft is renamed if that loses nothing, since a rename is atomic. Otherwise it is copied
    into the target, which then keeps its hard links, its owner and its attributes.
    """

    def __init__(
        self,
        connection: Connection,
        location: Location,
        mode: int | None,
        metadata: dict[bytes, bytes],
    ) -> None:
        self._connection, self._location, self._mode = connection, location, mode
        self._metadata = metadata
        self._size_bytes = 0
        # Write through a symlink instead of replacing it.
        self._target = (
            os.path.realpath(location.path) if os.path.islink(location.path) else location.path
        )
        self._folder = os.path.dirname(self._target)
        # The draft's path. It is empty for an O_TMPFILE draft, which can only be copied.
        self._draft = b""
        self._is_whole = False
        self._fd = self._open_draft()
        if metadata:
            self._try_metadata()

    def on_frame(self, kind: int, payload: bytes) -> None:
        if kind == protocol.CHUNK:
            self._size_bytes += len(payload)
            try:
                _write_all(self._fd, payload)
            except OSError as error:
                raise error_for(error, self._location.path) from None
        elif kind == protocol.DONE:
            end = protocol.file_end(self._location.path, self._size_bytes)
            Commit(self._connection, self._commit, self._location.path, end, self._fd)
            self._is_whole = True
        else:
            super().on_frame(kind, payload)

    def release(self) -> None:
        if self._draft and not (self._is_whole and self._draft == self._target):
            with self._location.as_user, suppress(OSError):
                if os.path.samestat(os.lstat(self._draft), os.fstat(self._fd)):
                    os.unlink(self._draft)
        os.close(self._fd)

    def _open_draft(self) -> int:
        in_place = self._location.flags & protocol.IN_PLACE
        with self._location.as_user:
            if not (exists := os.access(self._target, os.F_OK)):
                self._location.make_folders(self._folder)
            # A rename asks only for the folder's permission, and would replace a read-only file.
            elif not os.access(self._target, os.W_OK):
                raise OSError(errno.EACCES, self._target)
            if in_place and not exists:
                with suppress(FileExistsError):
                    return self._create(self._target, _NEW_FILE_MODE)
            elif not in_place:
                name = b"%s/.sandlot-upload-%s" % (self._folder, os.urandom(8).hex().encode())
                try:
                    return self._create(name, 0o600)
                except (PermissionError, FileNotFoundError):
                    if not exists:
                        raise
        try:
            return os.open(self._folder, os.O_RDWR | os.O_TMPFILE, 0o600)
        except OSError:  # As in /proc, or on a read-only mount.
            return os.open(b"/", os.O_RDWR | os.O_TMPFILE, 0o600)

    def _try_metadata(self) -> None:
        """Sets it on the draft, so that a refusal comes before the target has changed."""
        try:
            replace_metadata(self._fd, self._metadata)
        except OSError as error:
            self.release()
            if error.errno != errno.EOPNOTSUPP:
                raise
            why = f"the file system of {printable(self._target)} cannot hold metadata"
            raise RequestError(INVALID_REQUEST, why) from None

    def _create(self, path: bytes, mode: int) -> int:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        self._draft = path
        with suppress(OSError):  # Some filesystems have no owners.
            self._location.chown_to_user(fd)
        return fd

    def _commit(self) -> None:
        # Two copies into one file must not interleave. The lock is on the root folder, because a
        # lock on the target could wait for one that the user holds.
        copy_lock = os.open(b"/", os.O_RDONLY)
        with self._location.as_user:
            if self._draft == self._target:
                self._finish(self._fd, self._mode)
            elif not (self._draft and self._rename()):
                self._copy(copy_lock)
        if self._draft:
            sync_paths([self._folder])

    def _rename(self) -> bool:
        try:
            old = os.stat(self._target)
        except FileNotFoundError:
            old = None
        if old and not self._can_replace(old):
            return False
        usual = stat.S_IMODE(old.st_mode) if old else _NEW_FILE_MODE
        self._finish(self._fd, usual if self._mode is None else self._mode)
        try:
            os.rename(self._draft, self._target)
        except OSError as error:
            if error.errno != errno.EBUSY:  # The target is a mount point.
                raise
            return False
        return True

    def _can_replace(self, old: os.stat_result) -> bool:
        """Tries to give the draft the old file's owner and attributes.

        Returns whether to rename.
        """
        if old.st_nlink > 1:
            return False
        try:
            os.fchown(self._fd, old.st_uid, old.st_gid)
            _copy_attributes(self._target, self._fd)
        except OSError:
            # A copy could not change the mode of another user's file, so then rename anyway.
            is_owner = os.geteuid() in (0, old.st_uid)
            return not is_owner and self._mode not in (None, stat.S_IMODE(old.st_mode))
        return True

    def _copy(self, lock: int) -> None:
        fd = os.open(self._target, os.O_WRONLY | os.O_NONBLOCK)
        fcntl.flock(lock, fcntl.LOCK_EX)
        old = os.fstat(fd)
        _reserve(fd, old, self._size_bytes)
        # Set the mode first, so that a failure leaves the old content.
        if self._mode not in (None, stat.S_IMODE(old.st_mode)):
            os.fchmod(fd, self._mode or 0)
        for offset in range(0, self._size_bytes, _COPY_BYTES):
            _write_all(fd, os.pread(self._fd, _COPY_BYTES, offset))
        if old.st_size > self._size_bytes:
            os.ftruncate(fd, self._size_bytes)
        fcntl.flock(lock, fcntl.LOCK_UN)
        # A write clears the set-user-ID bit.
        has_mode = self._mode == stat.S_IMODE(os.fstat(fd).st_mode)
        self._finish(fd, None if has_mode else self._mode)

    def _finish(self, fd: int, mode: int | None) -> None:
        if mode is not None:
            os.fchmod(fd, mode)
        if self._location.flags & protocol.METADATA:
            replace_metadata(fd, self._metadata)
        sync_file(fd)


def _reserve(fd: int, old: os.stat_result, size_bytes: int) -> None:
    """Reserves the space, so that a full disk fails the copy before it has begun."""
    try:
        if size_bytes:
            linux.reserve(fd, size_bytes)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            os.ftruncate(fd, old.st_size)  # Gives back the part that was reserved.
            raise


def _copy_attributes(source: bytes, fd: int) -> None:
    names = os.listxattr(source)
    # The draft may have inherited an ACL from its folder.
    for name in set(os.listxattr(fd)).difference(names):
        os.removexattr(fd, name)
    for name in names:
        if name != _CAPABILITY:
            os.setxattr(fd, name, os.getxattr(source, name))


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
