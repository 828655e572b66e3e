"""Reads, writes and removes files, with the permissions of the user who asks."""

import errno
import os
import stat
from contextlib import suppress

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Accounts
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.errors import Refusal, refusal_for, shown
from sandlot_guest.places import Place

_CHUNK_BYTES = 128 * 1024
_NEW_FILE_MODE = 0o644


class Files:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts

    def read(self, connection: Connection, fields: list[bytes]) -> None:
        place = Place(self._accounts, fields)
        path = place.path
        try:
            with place.acting:
                # Checked before opening, which would disturb a FIFO's writer or a device.
                _require_regular(os.stat(path), path)
                fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except NotADirectoryError as error:
            raise Refusal(errors.FILE_NOT_FOUND, f"{shown(path)}: {error.strerror}") from None
        except OSError as error:
            raise refusal_for(error, path) from None
        connection.exchange = _Download(connection, fd, path)
        connection.send(DONE_FRAME)
        connection.call_when_writable()

    def write(self, connection: Connection, fields: list[bytes]) -> None:
        place = Place(self._accounts, fields)
        path = place.path
        if os.path.basename(path) in (b"", b".", b".."):
            raise Refusal(errors.INVALID_REQUEST, f"{shown(path)} names a directory")
        try:
            with place.acting:
                mode = int(place.rest[0]) if place.rest[0] else None
                kind = _Upload if place.flags & protocol.IN_PLACE else _Replacement
                connection.exchange = kind(connection, place, mode)
        except OSError as error:
            raise refusal_for(error, path) from None
        connection.send(DONE_FRAME)

    def remove(self, connection: Connection, fields: list[bytes]) -> None:
        place = Place(self._accounts, fields)
        path = place.path
        try:
            with place.acting:
                os.unlink(path)
        except OSError as error:
            raise refusal_for(error, path) from None
        connection.send(DONE_FRAME)


class _Download(Exchange):
    """Sends one chunk in each turn of the loop, so that other calls get theirs."""

    def __init__(self, connection: Connection, fd: int, path: bytes) -> None:
        self._connection = connection
        self._fd = fd
        self._path = path
        self._sent_bytes = 0
        # A growing log must not make the answer endless. Files in /proc claim to be empty.
        self._size_bytes = os.fstat(fd).st_size or 2**63

    def on_writable(self) -> None:
        try:
            data = os.read(self._fd, min(_CHUNK_BYTES, self._size_bytes - self._sent_bytes))
        except OSError as error:
            raise refusal_for(error, self._path) from None
        if not data:
            self._connection.finish(_file_end(self._path, self._sent_bytes))
            return
        self._sent_bytes += len(data)
        self._connection.send(protocol.frame(protocol.CHUNK, data))
        self._connection.call_when_writable()

    def release(self) -> None:
        os.close(self._fd)


class _Upload(Exchange):
    """Writes into the file itself, so an upload that is cut off leaves a part."""

    def __init__(self, connection: Connection, place: Place, mode: int | None) -> None:
        self._connection = connection
        self._place = place
        self._size_bytes = 0
        self._mode = mode
        # A symlink stays, and its target changes.
        path = place.path
        self._target = os.path.realpath(path) if os.path.islink(path) else path
        self._old = _replaceable(self._target)
        place.make_folders(os.path.dirname(self._target))
        self._fd = self._open()

    def on_frame(self, kind: int, payload: bytes) -> None:
        try:
            if kind == protocol.CHUNK:
                self._append(payload)
            elif kind == protocol.DONE:
                with self._place.acting:
                    self._commit()
                self._connection.finish(_file_end(self._place.path, self._size_bytes))
            else:
                super().on_frame(kind, payload)
        except OSError as error:
            raise refusal_for(error, self._place.path) from None

    def release(self) -> None:
        os.close(self._fd)

    def _open(self) -> int:
        return self._open_as(self._target, os.O_TRUNC | os.O_NONBLOCK, _NEW_FILE_MODE)

    def _open_as(self, path: bytes, flags: int, mode: int) -> int:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | flags, mode)
        if not self._old:
            with suppress(OSError):  # Some filesystems have no owners.
                self._place.hand_over(fd)
        return fd

    def _append(self, data: bytes) -> None:
        self._size_bytes += len(data)
        while data:
            data = data[os.write(self._fd, data) :]

    def _commit(self) -> None:
        if self._mode is not None:
            os.fchmod(self._fd, self._mode)


class _Replacement(_Upload):
    """Fills a file beside the target, and renames it only when the host says that it is whole."""

    def release(self) -> None:
        super().release()
        with self._place.acting, suppress(OSError):
            os.unlink(self._partial)

    def _open(self) -> int:
        folder = os.path.dirname(self._target)
        self._partial = b"%s/.sandlot-upload-%s" % (folder, os.urandom(8).hex().encode())
        return self._open_as(self._partial, os.O_EXCL, 0o600)

    def _commit(self) -> None:
        if self._old:
            with suppress(PermissionError):  # Only root may give a file away.
                os.fchown(self._fd, self._old.st_uid, self._old.st_gid)
        usual = stat.S_IMODE(self._old.st_mode) if self._old else _NEW_FILE_MODE
        os.fchmod(self._fd, usual if self._mode is None else self._mode)
        os.rename(self._partial, self._target)


def _replaceable(path: bytes) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    _require_regular(status, path)
    # A rename asks only for the folder's permission, and would replace a read-only file.
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, path)
    return status


def _require_regular(status: os.stat_result, path: bytes) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise Refusal(errors.INVALID_REQUEST, f"{shown(path)} is {kind}")


def _file_end(path: bytes, size_bytes: int) -> bytes:
    return protocol.frame(protocol.FILE_END, protocol.FILE_END_HEAD.pack(size_bytes) + path)
