"""The path of a file request, and in whose name it is handled."""

import os
import stat
from contextlib import nullcontext

from sandlot_guest import protocol
from sandlot_guest.accounts import Accounts

_MAX_NAME_BYTES = 255


class Place:
    """Work on it happens inside `with place.acting:`. `rest` holds the request's other fields."""

    def __init__(self, accounts: Accounts, fields: list[bytes]) -> None:
        path, user, flags, *self.rest = fields
        self.flags = int(flags)
        self.account = accounts.find(user)
        self.path = self.absolute(path)
        self.acting = nullcontext() if self.flags & protocol.AS_ROOT else self.account
        self._accounts = accounts

    def absolute(self, path: bytes) -> bytes:
        return self.account.absolute(path, self.flags)

    def hand_over(self, made: bytes | int) -> None:
        """What root makes in a user's name is that user's."""
        if self.flags & protocol.AS_ROOT:
            os.chown(made, self.account.uid, self.account.gid)

    def make_folders(self, path: bytes) -> None:
        missing, folder = [], os.path.normpath(path)
        while self.flags & protocol.AS_ROOT and not os.path.lexists(folder):
            missing.append(folder)
            folder = os.path.dirname(folder)
        os.makedirs(path, exist_ok=True)
        for folder in missing:
            self.hand_over(folder)

    def entry_frame(self, name: bytes, path: bytes, status: os.stat_result) -> bytes:
        is_link = stat.S_ISLNK(status.st_mode)
        numbers = (status.st_mode, status.st_size, status.st_mtime_ns, status.st_uid, status.st_gid)
        entry = protocol.pack_entry(*numbers, name, os.readlink(path) if is_link else b"")
        if self.flags & protocol.DETAILED:
            owner, group = self._accounts.names_of(status.st_uid, status.st_gid)
            real = _followed(path) if is_link else (b"", status.st_mode)
            entry += protocol.pack_details(owner[:_MAX_NAME_BYTES], group[:_MAX_NAME_BYTES], *real)
        return protocol.frame(protocol.ENTRY, entry)


def _followed(link: bytes) -> tuple[bytes, int]:
    try:
        return os.path.realpath(link), os.stat(link).st_mode
    except OSError:
        return b"", 0
