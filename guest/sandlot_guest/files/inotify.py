"""Turns inotify's events for a folder into frames."""

import itertools
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress

from sandlot_guest import linux, protocol
from sandlot_guest.errors import error_for
from sandlot_guest.files.location import Location
from sandlot_guest.files.walk import Steps, walk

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
# Leaves out events for unlinked files, such as an upload's temporary file.
_EXCLUDE_UNLINKED = 0x0400_0000
_WANTED = sum(_CHANGES) | _EXCLUDE_UNLINKED
_STEPS_PER_TURN = 64


class Changes:
    """One inotify instance for a folder and, if recursive, all folders below it."""

    def __init__(self, location: Location, recursive: bool) -> None:
        self._location, self._root, self._recursive = location, location.path, recursive
        try:
            self.fd = linux.inotify()
        except OSError as error:
            raise error_for(error, self._root) from None
        # Watch descriptor to relative path. A path ends in a slash, and the root's is empty.
        self._folders: dict[int, bytes] = {}
        self.scans: list[Steps] = []

    @property
    def is_over(self) -> bool:
        return not self._folders

    def first_scan(self) -> Steps:
        try:
            yield from (b"" for _ in self._add(b""))
        except OSError as error:
            raise error_for(error, self._root) from None

    def advance_scan(self) -> list[bytes]:
        """Advances the first pending scan by a few steps, so a large tree delays no other call."""
        with self._location.as_user:
            frames = list(itertools.islice(self.scans[0], _STEPS_PER_TURN))
        if len(frames) < _STEPS_PER_TURN:
            self.scans.pop(0)
        return frames

    def read(self) -> list[bytes]:
        try:
            events = os.read(self.fd, 16 * 1024)
        except BlockingIOError:
            return []
        frames, at = [], 0
        while at < len(events):
            number, mask, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            for change, name in self._changes(number, mask, events[at - length : at].rstrip(b"\0")):
                frames.append(change_frame(change, name))
        return frames

    def _scan(self, new_folder: bytes) -> Steps:
        try:
            yield from (
                change_frame(protocol.CREATED, each) for each in self._add(new_folder + b"/")
            )
        except FileNotFoundError:
            pass
        except OSError:
            yield change_frame(protocol.OVERFLOWED, new_folder)

    def _add(self, folder: bytes) -> Iterator[bytes]:
        """Starts watching a folder, and yields the entries that are already in it."""
        path = self._root + b"/" + folder
        self._folders[linux.watch(self.fd, path, _WANTED | _ONLY_FOLDER)] = folder
        # The walk lists a folder only after its watch is added, so no new file is missed.
        for name, status in walk(path, depth=0, skip_unreadable=True) if self._recursive else ():
            if stat.S_ISDIR(status.st_mode):
                with suppress(FileNotFoundError, PermissionError):
                    number = linux.watch(self.fd, path + name, _WANTED | _ONLY_FOLDER)
                    self._folders[number] = folder + name + b"/"
            yield folder + name

    def _changes(self, number: int, mask: int, name: bytes) -> list[tuple[int, bytes]]:
        if mask & _OVERFLOW:
            return [(protocol.OVERFLOWED, b"")]
        if mask & _IGNORED:
            self._folders.pop(number, None)
        if not name or number not in self._folders:
            return []
        name = self._folders[number] + name
        changes = [(change, name) for bit, change in _CHANGES.items() if mask & bit]
        if mask & _IS_FOLDER and mask & _MOVED_FROM:
            inside = name + b"/"
            self._folders = {n: f for n, f in self._folders.items() if not f.startswith(inside)}
        elif mask & _IS_FOLDER and mask & (_CREATE | _MOVED_TO) and self._recursive:
            self.scans.append(self._scan(name))
        return changes


def change_frame(change: int, name: bytes) -> bytes:
    return protocol.frame(protocol.CHANGE, bytes([change]) + name)
