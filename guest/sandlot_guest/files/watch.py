"""Reports changes in a folder, either as they happen or when the host polls."""

import itertools
import os
from select import EPOLLIN

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Accounts
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.errors import RequestError, printable
from sandlot_guest.files.inotify import Changes, change_frame
from sandlot_guest.files.location import Location
from sandlot_guest.files.walk import Steps
from sandlot_guest.loop import Loop

# A client that dies leaves its watch behind, so beyond this the least recently polled is evicted.
MAX_KEPT = 64


class Watch(Exchange):
    def __init__(
        self, loop: Loop, accounts: Accounts, connection: Connection, fields: list[bytes]
    ) -> None:
        location = Location(accounts, fields)
        self._loop, self._connection = loop, connection
        self._changes = changes = Changes(location, recursive=bool(location.rest[0]))
        connection.exchange = self
        changes.scans.append(each for each in itertools.chain(changes.first_scan(), [DONE_FRAME]))
        self.on_writable()

    def on_writable(self) -> None:
        if not self._changes.scans:
            self._loop.watch(self._changes.fd, EPOLLIN, self._on_readable)
            return
        self._loop.unwatch(self._changes.fd)
        self._connection.send(b"".join(self._changes.advance_scan()))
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
            # Stop reading. If the kernel's queue fills up, it reports an overflow.
            self._loop.unwatch(self._changes.fd)


class KeptWatches:
    """Watches that need no connection, and so last through a suspend."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._kept: dict[bytes, _Kept] = {}

    def keep(self, location: Location, recursive: bytes, watch_id: bytes) -> Steps:
        changes = Changes(location, bool(recursive))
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
            raise RequestError(errors.NOT_FOUND, f"there is no watch {printable(watch_id)}")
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
            self.frames += self._changes.advance_scan()
        if self._changes.scans:
            self._loop.call_later(0, self.collect)
        if len(self.frames) > protocol.MAX_KEPT_CHANGES:
            self.frames[protocol.MAX_KEPT_CHANGES - 1 :] = [change_frame(protocol.OVERFLOWED, b"")]

    def close(self) -> None:
        self._loop.cancel(self.collect)
        self._loop.unwatch(self._changes.fd)
        os.close(self._changes.fd)
