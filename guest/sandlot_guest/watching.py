"""Tells of changes in a folder, from inotify."""

import itertools
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from select import EPOLLIN

from sandlot_guest import linux, protocol
from sandlot_guest.accounts import Account, Accounts
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.errors import refusal_for
from sandlot_guest.loop import Loop
from sandlot_guest.walking import Steps, walk

_EVENT = struct.Struct("iIII")
_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _ONLY_FOLDER, _IS_FOLDER = 0x4000, 0x8000, 0x0100_0000, 0x4000_0000
_CHANGES = {
    _CREATE: protocol.CREATED,
    _MOVED_TO: protocol.CREATED,
    _MODIFY: protocol.WRITTEN,
    _DELETE: protocol.REMOVED,
    _MOVED_FROM: protocol.MOVED_AWAY,
    _ATTRIB: protocol.ATTRIBUTES_CHANGED,
}
_WANTED = sum(_CHANGES)
_STEPS_PER_TURN = 64


class Watch(Exchange):
    def __init__(
        self, loop: Loop, connection: Connection, account: Account, root: bytes, recursive: bool
    ) -> None:
        self._loop, self._connection, self._account = loop, connection, account
        self._root, self._recursive = root, recursive
        self._fd = linux.inotify()
        # Each with its closing slash, and empty for the root.
        self._folders: dict[int, bytes] = {}
        self._scans: list[Steps] = []

    @classmethod
    def begin(
        cls, loop: Loop, accounts: Accounts, connection: Connection, fields: list[bytes]
    ) -> None:
        account = accounts.find(fields[1])
        root = os.path.join(account.start, fields[0])
        try:
            connection.exchange = watch = cls(loop, connection, account, root, bool(fields[2]))
        except OSError as error:
            raise refusal_for(error, root) from None
        watch._scans.append(watch._first_scan())
        watch.on_writable()

    def on_writable(self) -> None:
        if not self._scans:
            self._loop.watch(self._fd, EPOLLIN, self._on_readable)
            return
        # A little in each turn, so that a large tree holds up no other call.
        self._loop.unwatch(self._fd)
        with self._account:
            frames = list(itertools.islice(self._scans[0], _STEPS_PER_TURN))
        if len(frames) < _STEPS_PER_TURN:
            self._scans.pop(0)
        self._connection.send(b"".join(frames))
        self._connection.call_when_writable()

    def release(self) -> None:
        self._loop.unwatch(self._fd)
        os.close(self._fd)

    def _first_scan(self) -> Steps:
        try:
            yield from (b"" for _ in self._add(b""))
        except OSError as error:
            raise refusal_for(error, self._root) from None
        yield DONE_FRAME

    def _scan(self, new_folder: bytes) -> Steps:
        try:
            yield from (_frame(protocol.CREATED, each) for each in self._add(new_folder + b"/"))
        except FileNotFoundError:
            pass
        except OSError:
            yield _frame(protocol.OVERFLOWED, new_folder)

    def _add(self, folder: bytes) -> Iterator[bytes]:
        """Yields what is already in it."""
        path = self._root + b"/" + folder
        self._folders[linux.watch(self._fd, path, _WANTED | _ONLY_FOLDER)] = folder
        # The walk lists a folder only after we have begun to watch it, so nothing falls between.
        for name, status in walk(path, depth=0, past_closed=True) if self._recursive else ():
            if stat.S_ISDIR(status.st_mode):
                with suppress(FileNotFoundError, PermissionError):
                    number = linux.watch(self._fd, path + name, _WANTED | _ONLY_FOLDER)
                    self._folders[number] = folder + name + b"/"
            yield folder + name

    def _on_readable(self, _events: int) -> None:
        try:
            events = os.read(self._fd, 16 * 1024)
        except BlockingIOError:
            return
        frames, at = [], 0
        while at < len(events):
            number, mask, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            for change, name in self._changes(number, mask, events[at - length : at].rstrip(b"\0")):
                frames.append(_frame(change, name))
        self._connection.send(b"".join(frames))
        if not self._folders:
            self._connection.finish(DONE_FRAME)
        elif self._scans:
            self.on_writable()
        elif self._connection.blocked:
            # The kernel's queue then fills, and says so.
            self._loop.unwatch(self._fd)

    def _changes(self, number: int, mask: int, name: bytes) -> list[tuple[int, bytes]]:
        if mask & _OVERFLOW:
            return [(protocol.OVERFLOWED, b"")]
        if mask & _IGNORED:
            self._folders.pop(number, None)
        if not name or number not in self._folders:
            return []
        name = self._folders[number] + name
        changes = [(_CHANGES[mask & _WANTED], name)]
        if mask & _IS_FOLDER and mask & _MOVED_FROM:
            inside = name + b"/"
            self._folders = {n: f for n, f in self._folders.items() if not f.startswith(inside)}
        elif mask & _IS_FOLDER and mask & (_CREATE | _MOVED_TO) and self._recursive:
            self._scans.append(self._scan(name))
        return changes


def _frame(change: int, name: bytes) -> bytes:
    return protocol.frame(protocol.CHANGE, bytes([change]) + name)
