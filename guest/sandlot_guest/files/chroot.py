"""Serves a file request under another root, where every path and every symlink then resolves."""

import os

from sandlot_guest.accounts import Accounts
from sandlot_guest.connection import Connection, Exchange
from sandlot_guest.files.handlers import file_handlers


class Chroot:
    """Inside a `with` block, which may nest, the agent's root is the folder `root`."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._depth, self._own_root = 0, -1

    def close(self) -> None:
        """Called when the request has ended."""

    def __enter__(self) -> None:
        if self._depth == 0:
            self._own_root = os.open("/", os.O_PATH)
            _change_root(self._root)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            _change_root(self._own_root)
            os.close(self._own_root)


def serve_under(
    chroot: Chroot, accounts: Accounts, connection: Connection, kind: int, fields: list[bytes]
) -> None:
    try:
        with chroot:
            file_handlers(connection.loop, accounts)[kind](connection, fields)
    finally:
        if connection.exchange:
            connection.exchange = _Under(connection.exchange, chroot)
        else:
            chroot.close()


class _Under(Exchange):
    """Runs each later step of a file call under the same root."""

    def __init__(self, exchange: Exchange, chroot: Chroot) -> None:
        self._exchange, self._chroot = exchange, chroot

    def on_frame(self, kind: int, payload: bytes) -> None:
        with self._chroot:
            self._exchange.on_frame(kind, payload)

    def on_writable(self) -> None:
        with self._chroot:
            self._exchange.on_writable()

    def release(self) -> None:
        try:
            with self._chroot:
                self._exchange.release()
        finally:
            self._chroot.close()


def _change_root(folder: int) -> None:
    os.fchdir(folder)
    os.chroot(".")
