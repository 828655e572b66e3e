"""Writes a tree from the host's entries and chunks. Each file appears whole, or not at all."""

import errno
import os
import stat
from contextlib import suppress
from functools import partial

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Account, Accounts
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.errors import RequestError, error_for
from sandlot_guest.files.durability import Commit, sync_filesystems
from sandlot_guest.files.location import Location

# The agent keeps each folder's path until the end, and the guest stops if it runs out of memory.
MAX_FOLDER_BYTES = 64 * 1024 * 1024
_BYTES_PER_FOLDER = 200


class TreeUpload(Exchange):
    def __init__(self, connection: Connection, account: Account, root: bytes) -> None:
        self._connection, self._account, self._root = connection, account, root
        self._partial_name = b"/.sandlot-upload-" + os.urandom(8).hex().encode()
        self._partial = self._path = b""
        self._fd = -1
        self._left = self._mode = self._modified_ns = self._total_bytes = self._folder_bytes = 0
        self._known_folders: set[bytes] = set()
        # Folders get their modes and times last: filling one needs write access and changes its
        # time.
        self._folders: list[tuple[bytes, int, int]] = []

    @classmethod
    def begin(cls, accounts: Accounts, connection: Connection, fields: list[bytes]) -> None:
        location = Location(accounts, fields)
        account, root = location.account, location.path
        try:
            with account:
                os.makedirs(root, exist_ok=True)
        except OSError as error:
            raise error_for(error, root) from None
        connection.exchange = cls(connection, account, root)
        connection.send(DONE_FRAME)

    def on_frame(self, kind: int, payload: bytes) -> None:
        try:
            with self._account:
                if kind == protocol.CHUNK:
                    self._append(payload)
                elif kind == protocol.ENTRY:
                    self._add(payload)
                else:
                    self._finish_folders()
        except OSError as error:
            raise error_for(error, self._path) from None
        if kind == protocol.DONE:
            flush = partial(sync_filesystems, [self._root, *self._known_folders])
            end = protocol.file_end(self._root, self._total_bytes)
            Commit(self._connection, flush, self._root, end)

    def release(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        if self._partial:
            with self._account, suppress(OSError):
                os.unlink(self._partial)

    def _add(self, payload: bytes) -> None:
        mode, self._left, self._modified_ns, uid, gid, name, target = protocol.unpack_entry(payload)
        self._path, self._mode = self._root + b"/" + name, stat.S_IMODE(mode)
        folder = self._path if stat.S_ISDIR(mode) else self._path.rpartition(b"/")[0]
        if stat.S_ISDIR(mode) or folder not in self._known_folders:
            self._folder_bytes += len(folder) + _BYTES_PER_FOLDER
            if self._folder_bytes > MAX_FOLDER_BYTES:
                message = "the archive has too many folders; send it in parts"
                raise RequestError(errors.TOO_LARGE, message)
        if folder not in self._known_folders:
            os.makedirs(folder, exist_ok=True)
            self._known_folders.add(folder)
        if stat.S_ISDIR(mode):
            _chown(folder, uid, gid)
            self._folders.append((folder, self._mode, self._modified_ns))
            return
        self._partial = folder + self._partial_name
        if stat.S_ISLNK(mode):
            os.symlink(target, self._partial)
            _chown(self._partial, uid, gid)
        elif target:
            os.link(self._root + b"/" + target, self._partial, follow_symlinks=False)
        else:
            self._fd = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            _chown(self._partial, uid, gid)
            self._append(b"")
            return
        os.rename(self._partial, self._path)
        # A rename does nothing if both names are links to one file.
        with suppress(FileNotFoundError):
            os.unlink(self._partial)

    def _append(self, data: bytes) -> None:
        self._left -= len(data)
        self._total_bytes += len(data)
        while data:
            data = data[os.write(self._fd, data) :]
        if self._left == 0:
            os.fchmod(self._fd, self._mode)
            os.utime(self._fd, ns=(self._modified_ns, self._modified_ns))
            os.rename(self._partial, self._path)
            os.close(self._fd)
            self._fd = -1

    def _finish_folders(self) -> None:
        if self._fd >= 0:
            raise OSError(errno.EINVAL, "")
        for folder, mode, modified_ns in reversed(self._folders):
            # The folder may belong to another user, as /usr does.
            with suppress(PermissionError):
                os.utime(folder, ns=(modified_ns, modified_ns))
                os.chmod(folder, mode)


def _chown(path: bytes, uid: int, gid: int) -> None:
    """Sets the owner if the entry names one, which only a build's entries do."""
    if uid or gid:
        os.lchown(path, uid, gid)
