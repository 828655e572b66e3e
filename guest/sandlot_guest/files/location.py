"""The path of a file request, and the user whose permissions apply."""

import os
import stat
from contextlib import nullcontext

from sandlot_guest import protocol
from sandlot_guest.accounts import Accounts
from sandlot_guest.files.metadata import read_metadata

_MAX_NAME_BYTES = 255


class Location:
    """Access the path inside `with location.as_user:`. `rest` holds the request's other fields."""

    def __init__(self, accounts: Accounts, fields: list[bytes]) -> None:
        path, user, flags, *self.rest = fields
        self.flags = int(flags)
        self.account = accounts.find(user)
        self._accounts = accounts
        self.path = self.absolute(path)
        self.as_user = nullcontext() if self.flags & protocol.AS_ROOT else self.account
        # The files and folders to flush before the call ends.
        self.changed: list[bytes] = []

    def absolute(self, path: bytes) -> bytes:
        return self._accounts.absolute(self.account, path, self.flags)

    def chown_to_user(self, made: bytes | int) -> None:
        """If the request runs as root, gives a new file or folder to the user that it names."""
        if self.flags & protocol.AS_ROOT:
            os.chown(made, self.account.uid, self.account.gid)

    def make_folders(self, path: bytes) -> None:
        missing, folder = [], os.path.normpath(path)
        while self.flags & protocol.AS_ROOT and not os.path.lexists(folder):
            missing.append(folder)
            folder = os.path.dirname(folder)
        os.makedirs(path, exist_ok=True)
        for folder in missing:
            self.chown_to_user(folder)

    def entry_frame(self, name: bytes, path: bytes, status: os.stat_result) -> bytes:
        is_link = stat.S_ISLNK(status.st_mode)
        numbers = (status.st_mode, status.st_size, status.st_mtime_ns, status.st_uid, status.st_gid)
        entry = protocol.pack_entry(*numbers, name, os.readlink(path) if is_link else b"")
        if self.flags & protocol.DETAILED:
            owner, group = self._accounts.names_of(status.st_uid, status.st_gid)
            real = _followed(path) if is_link else (b"", status.st_mode)
            entry += protocol.pack_details(owner[:_MAX_NAME_BYTES], group[:_MAX_NAME_BYTES], *real)
            if self.flags & protocol.METADATA:
                entry += protocol.pack_metadata(read_metadata(path))
        return protocol.frame(protocol.ENTRY, entry)


def _followed(link: bytes) -> tuple[bytes, int]:
    try:
        return os.path.realpath(link), os.stat(link).st_mode
    except OSError:
        return b"", 0
