"""Looks at and rearranges files and folders, with the permissions of the user who asks."""

import errno
import itertools
import os
import stat
from collections.abc import Callable

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Accounts
from sandlot_guest.connection import Connection
from sandlot_guest.errors import Refusal, shown
from sandlot_guest.places import Place
from sandlot_guest.walking import Stepper, Steps, walk

_CHUNK_BYTES = 128 * 1024


def handler(accounts: Accounts, steps: Callable[..., Steps]) -> Callable[..., None]:
    """For a request whose fields are a place and what else `steps` takes."""

    def handle(connection: Connection, fields: list[bytes]) -> None:
        place = Place(accounts, fields)
        Stepper(connection, place, steps(place, *place.rest))

    return handle


def look_at(place: Place, other: bytes = b"") -> Steps:
    path = other or place.path
    try:
        yield place.entry_frame(os.path.normpath(path), path, os.lstat(path))
    except NotADirectoryError:
        raise OSError(errno.ENOENT, "", path) from None


def list_folder(place: Place, depth: bytes, skipped: bytes, most: bytes) -> Steps:
    path = place.path
    folder = os.path.normpath(path).rstrip(b"/") + b"/"
    found = itertools.islice(walk(path, int(depth), past_closed=True), int(skipped) + int(most))
    for number, (name, status) in enumerate(found):
        wanted = number >= int(skipped)
        yield place.entry_frame(folder + name, path + b"/" + name, status) if wanted else b""


def make_folder(place: Place, mode: bytes) -> Steps:
    place.make_folders(place.path)
    if mode:
        os.chmod(place.path, int(mode))
    yield from look_at(place)


def change_mode(place: Place, mode: bytes) -> Steps:
    os.chmod(place.path, int(mode))
    yield from look_at(place)


def move(place: Place, to: bytes) -> Steps:
    path, target = place.path, place.absolute(to)
    os.lstat(path)
    place.make_folders(os.path.dirname(target.rstrip(b"/")) or b"/")
    try:
        os.rename(path, target)
    except OSError as error:
        error.filename = path + b" to " + target
        raise
    yield from look_at(place, target)


def remove_tree(place: Place) -> Steps:
    # With its slash, a symlink would stand for the folder that it leads to.
    path = place.path.rstrip(b"/")
    if os.path.basename(path) in (b"", b".", b".."):
        raise Refusal(errors.INVALID_REQUEST, f"{shown(path or b'/')} is not removed by that name")
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    folders = [path]
    for name, status in walk(path, depth=0):
        if stat.S_ISDIR(status.st_mode):
            folders.append(path + b"/" + name)
        else:
            os.unlink(path + b"/" + name)
        yield b""
    for folder in reversed(folders):
        os.rmdir(folder)
        yield b""


def read_tree(place: Place) -> Steps:
    """Each entry, and after a file's as many bytes as it says. Sockets and devices are left out."""
    for name, status in walk(place.path, depth=0):
        if stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield place.entry_frame(name, place.path + b"/" + name, status)
        elif stat.S_ISREG(status.st_mode):
            yield from _read_file(place, name)


def _read_file(place: Place, name: bytes) -> Steps:
    path = place.path + b"/" + name
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return
    try:
        yield place.entry_frame(name, path, status := os.fstat(fd))
        left = status.st_size
        while left:
            if not (data := os.read(fd, min(left, _CHUNK_BYTES))):
                raise Refusal(errors.INVALID_REQUEST, f"{shown(path)} shrank while it was read")
            left -= len(data)
            yield protocol.frame(protocol.CHUNK, data)
    finally:
        os.close(fd)
