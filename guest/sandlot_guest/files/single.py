"""Reads, writes and removes files, with the permissions of the user who asks."""

import os
import stat
from contextlib import suppress
from functools import partial

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Accounts
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.errors import RequestError, error_for, printable
from sandlot_guest.files.durability import Commit, sync_paths
from sandlot_guest.files.location import Location
from sandlot_guest.files.upload import Upload

_CHUNK_BYTES = 128 * 1024


class Files:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts

    def read(self, connection: Connection, fields: list[bytes]) -> None:
        location = Location(self._accounts, fields)
        path = location.path
        try:
            with location.as_user:
                # Checked before opening, which would disturb a FIFO's writer or a device.
                _require_regular(os.stat(path), path)
                fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except NotADirectoryError as error:
            raise RequestError(
                errors.FILE_NOT_FOUND, f"{printable(path)}: {error.strerror}"
            ) from None
        except OSError as error:
            raise error_for(error, path) from None
        connection.exchange = _Download(connection, fd, path)
        connection.send(DONE_FRAME)
        connection.call_when_writable()

    def write(self, connection: Connection, fields: list[bytes]) -> None:
        location = Location(self._accounts, fields)
        path = location.path
        if os.path.basename(path) in (b"", b".", b".."):
            raise RequestError(errors.INVALID_REQUEST, f"{printable(path)} names a directory")
        try:
            with location.as_user, suppress(FileNotFoundError):
                _require_regular(os.stat(path), path)
            mode = int(location.rest[0]) if location.rest[0] else None
            metadata = dict(zip(location.rest[1::2], location.rest[2::2], strict=True))
            connection.exchange = Upload(connection, location, mode, metadata)
        except OSError as error:
            raise error_for(error, path) from None
        connection.send(DONE_FRAME)

    def remove(self, connection: Connection, fields: list[bytes]) -> None:
        location = Location(self._accounts, fields)
        path = location.path
        try:
            with location.as_user:
                os.unlink(path)
        except OSError as error:
            raise error_for(error, path) from None
        Commit(connection, partial(sync_paths, [os.path.dirname(path)]), path, DONE_FRAME)


class _Download(Exchange):
    """Sends one chunk in each turn of the loop, so that other calls are served in between."""

    def __init__(self, connection: Connection, fd: int, path: bytes) -> None:
        self._connection = connection
        self._fd = fd
        self._path = path
        self._sent_bytes = 0
        # Stop at the present size, or a growing log would never end. Files in /proc report size 0.
        self._size_bytes = os.fstat(fd).st_size or 2**63

    def on_writable(self) -> None:
        try:
            data = os.read(self._fd, min(_CHUNK_BYTES, self._size_bytes - self._sent_bytes))
        except OSError as error:
            raise error_for(error, self._path) from None
        if not data:
            self._connection.finish(protocol.file_end(self._path, self._sent_bytes))
            return
        self._sent_bytes += len(data)
        self._connection.send(protocol.frame(protocol.CHUNK, data))
        self._connection.call_when_writable()

    def release(self) -> None:
        os.close(self._fd)


def _require_regular(status: os.stat_result, path: bytes) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise RequestError(errors.INVALID_REQUEST, f"{printable(path)} is {kind}")
