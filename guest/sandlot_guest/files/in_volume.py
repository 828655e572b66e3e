"""Serves IN_VOLUME, which carries a file request into a mounted volume."""

import os

from sandlot_guest import protocol
from sandlot_guest.accounts import Account, Accounts
from sandlot_guest.connection import Connection
from sandlot_guest.disks import Volumes
from sandlot_guest.files.chroot import Chroot, serve_under


def serve(
    volumes: Volumes, accounts: Accounts, connection: Connection, fields: list[bytes]
) -> None:
    number, kind, payload = fields
    fields = protocol.unpack_fields(payload)
    chroot, user = Chroot(volumes.roots[int(number)]), _OneAccount(accounts.find(fields[1]))
    serve_under(chroot, user, connection, int(kind), fields)


class _OneAccount(Accounts):
    """A volume has no users and no home folders, so the account is looked up outside it."""

    def __init__(self, account: Account) -> None:
        super().__init__(on_variables=lambda _: None)
        self._account = account

    def find(self, user: bytes) -> Account:
        return self._account

    def absolute(self, account: Account, path: bytes, flags: int) -> bytes:
        return os.path.join(b"/", path)
