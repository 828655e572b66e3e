"""Tells of changes in a folder: as they happen, or when the host asks."""

import itertools
import os
from select import EPOLLIN

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Accounts
from sandlot_guest.changes import Changes, change_frame
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.errors import Refusal, shown
from sandlot_guest.loop import Loop
from sandlot_guest.places import Place
from sandlot_guest.walking import Steps

# A client that dies leaves its watch behind, so the one that was asked least recently gives way.
MAX_KEPT = 64


class Watch(Exchange):
    def __init__(
        self, loop: Loop, accounts: Accounts, connection: Connection, fields: list[bytes]
    ) -> None:
        place = Place(accounts, fields)
        self._loop, self._connection = loop, connection
        self._changes = changes = Changes(place, recursive=bool(place.rest[0]))
        connection.exchange = self
        changes.scans.append(each for each in itertools.chain(changes.first_scan(), [DONE_FRAME]))
        self.on_writable()

    def on_writable(self) -> None:
        if not self._changes.scans:
            self._loop.watch(self._changes.fd, EPOLLIN, self._on_readable)
            return
        self._loop.unwatch(self._changes.fd)
        self._connection.send(b"".join(self._changes.scan_on()))
        self._connection.call_when_writable()

    def release(self) -> None:
        self._loop.unwatch(self._changes.fd)
        os.close(self._changes.fd)

    def _on_readable(self, _events: int) -> None:
        self._connection.send(b"".join(self._changes.read()))
        if self._changes.is_over:
            self._connection.finish(DONE_FRAME)
        elif self._changes.scans:
            self.on_writable()
        elif self._connection.blocked:
            # The kernel's queue then fills, and says so.
            self._loop.unwatch(self._changes.fd)


class KeptWatches:
    """Watches that need no connection, and so last through a suspend."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._kept: dict[bytes, _Kept] = {}

    def keep(self, place: Place, recursive: bytes, watch_id: bytes) -> Steps:
        changes = Changes(place, bool(recursive))
        try:
            yield from changes.first_scan()
        except BaseException:
            os.close(changes.fd)
            raise
        if watch_id in self._kept or len(self._kept) >= MAX_KEPT:
            self._kept.pop(watch_id if watch_id in self._kept else next(iter(self._kept))).close()
        self._kept[watch_id] = _Kept(self._loop, changes)

    def take(self, connection: Connection, fields: list[bytes]) -> None:
        watch_id, is_last = fields
        if (kept := self._kept.pop(watch_id, None)) is None:
            raise Refusal(errors.NOT_FOUND, f"there is no watch {shown(watch_id)}")
        kept.collect()
        frames, kept.frames = kept.frames, []
        if is_last:
            kept.close()
        else:
            self._kept[watch_id] = kept
        connection.send(b"".join((DONE_FRAME, *frames, DONE_FRAME)))


class _Kept:
    def __init__(self, loop: Loop, changes: Changes) -> None:
        self.frames: list[bytes] = []
        self._loop, self._changes = loop, changes
        loop.watch(changes.fd, EPOLLIN, self.collect)

    def collect(self, _events: int = 0) -> None:
        self.frames += self._changes.read()
        if self._changes.scans:
            self.frames += self._changes.scan_on()
        if self._changes.scans:
            self._loop.call_later(0, self.collect)
        if len(self.frames) > protocol.MAX_KEPT_CHANGES:
            self.frames[protocol.MAX_KEPT_CHANGES - 1 :] = [change_frame(protocol.OVERFLOWED, b"")]

    def close(self) -> None:
        self._loop.cancel(self.collect)
        self._loop.unwatch(self._changes.fd)
        os.close(self._changes.fd)
