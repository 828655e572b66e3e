"""Stat, list, mkdir, chmod, move and the requests on whole trees, as generators of frames."""

import errno
import itertools
import os
import stat
from collections.abc import Callable

from sandlot_guest import errors, protocol
from sandlot_guest.accounts import Accounts
from sandlot_guest.connection import Connection
from sandlot_guest.errors import RequestError, printable
from sandlot_guest.files.location import Location
from sandlot_guest.files.walk import Stepper, Steps, walk

_CHUNK_BYTES = 128 * 1024


def handler(accounts: Accounts, steps: Callable[..., Steps]) -> Callable[..., None]:
    """Makes the handler of a request whose fields are a location and the arguments of `steps`."""

    def handle(connection: Connection, fields: list[bytes]) -> None:
        location = Location(accounts, fields)
        Stepper(connection, location, steps(location, *location.rest))

    return handle


def stat_path(location: Location, other: bytes = b"") -> Steps:
    path = other or location.path
    try:
        yield location.entry_frame(os.path.normpath(path), path, os.lstat(path))
    except NotADirectoryError:
        raise OSError(errno.ENOENT, "", path) from None


def list_folder(location: Location, depth: bytes, skipped: bytes, most: bytes) -> Steps:
    path = location.path
    folder = os.path.normpath(path).rstrip(b"/") + b"/"
    found = itertools.islice(walk(path, int(depth), skip_unreadable=True), int(skipped) + int(most))
    for number, (name, status) in enumerate(found):
        wanted = number >= int(skipped)
        yield location.entry_frame(folder + name, path + b"/" + name, status) if wanted else b""


def make_folder(location: Location, mode: bytes) -> Steps:
    location.make_folders(location.path)
    if mode:
        os.chmod(location.path, int(mode))
    location.changed += [location.path, _parent(location.path)]
    yield from stat_path(location)


def change_mode(location: Location, mode: bytes) -> Steps:
    os.chmod(location.path, int(mode))
    location.changed.append(location.path)
    yield from stat_path(location)


def change_owner(location: Location, uid: bytes, gid: bytes) -> Steps:
    os.chown(location.path, int(uid or -1), int(gid or -1))
    location.changed.append(location.path)
    yield from stat_path(location)


def move(location: Location, to: bytes) -> Steps:
    path, target = location.path, location.absolute(to)
    os.lstat(path)
    location.make_folders(_parent(target))
    try:
        os.rename(path, target)
    except OSError as error:
        error.filename = path + b" to " + target
        raise
    location.changed += {_parent(path), _parent(target)}
    yield from stat_path(location, target)


def remove_tree(location: Location) -> Steps:
    # With a trailing slash, a symlink would resolve to the folder that it points to.
    path = location.path.rstrip(b"/")
    if os.path.basename(path) in (b"", b".", b".."):
        raise RequestError(
            errors.INVALID_REQUEST, f"{printable(path or b'/')} is not removed by that name"
        )
    location.changed.append(_parent(path))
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


def read_tree(location: Location) -> Steps:
    """Yields each entry, followed by the content if it is a file. Skips sockets and devices."""
    for name, status in walk(location.path, depth=0):
        if stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield location.entry_frame(name, location.path + b"/" + name, status)
        elif stat.S_ISREG(status.st_mode):
            yield from _read_file(location, name)


def _parent(path: bytes) -> bytes:
    return os.path.dirname(path.rstrip(b"/")) or b"/"


def _read_file(location: Location, name: bytes) -> Steps:
    path = location.path + b"/" + name
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return
    try:
        yield location.entry_frame(name, path, status := os.fstat(fd))
        left = status.st_size
        while left:
            if not (data := os.read(fd, min(left, _CHUNK_BYTES))):
                raise RequestError(
                    errors.INVALID_REQUEST, f"{printable(path)} shrank while it was read"
                )
            left -= len(data)
            yield protocol.frame(protocol.CHUNK, data)
    finally:
        os.close(fd)
