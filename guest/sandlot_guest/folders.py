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
from sandlot_guest.walking import Stepper, Steps, entry_frame, walk

_CHUNK_BYTES = 128 * 1024


def handler(accounts: Accounts, steps: Callable[..., Steps]) -> Callable[..., None]:
    """For a request whose fields are a path, a user and what else `steps` takes."""

    def handle(connection: Connection, fields: list[bytes]) -> None:
        account = accounts.find(fields[1])
        path = os.path.join(account.start, fields[0])
        Stepper(connection, account, path, steps(path, account.start, *fields[2:]))

    return handle


def look_at(path: bytes, _start: bytes) -> Steps:
    try:
        yield entry_frame(os.path.normpath(path), path, os.lstat(path))
    except NotADirectoryError:
        raise OSError(errno.ENOENT, "", path) from None


def list_folder(path: bytes, _start: bytes, depth: bytes, skipped: bytes, most: bytes) -> Steps:
    folder = os.path.normpath(path).rstrip(b"/") + b"/"
    found = itertools.islice(walk(path, int(depth), past_closed=True), int(skipped) + int(most))
    for number, (name, status) in enumerate(found):
        wanted = number >= int(skipped)
        yield entry_frame(folder + name, path + b"/" + name, status) if wanted else b""


def make_folder(path: bytes, start: bytes, mode: bytes) -> Steps:
    os.makedirs(path, exist_ok=True)
    if mode:
        os.chmod(path, int(mode))
    yield from look_at(path, start)


def change_mode(path: bytes, start: bytes, mode: bytes) -> Steps:
    os.chmod(path, int(mode))
    yield from look_at(path, start)


def move(path: bytes, start: bytes, to: bytes) -> Steps:
    target = os.path.join(start, to)
    os.lstat(path)
    os.makedirs(os.path.dirname(target.rstrip(b"/")) or b"/", exist_ok=True)
    try:
        os.rename(path, target)
    except OSError as error:
        error.filename = path + b" to " + target
        raise
    yield from look_at(target, start)


def remove_tree(path: bytes, _start: bytes) -> Steps:
    # With its slash, a symlink would stand for the folder that it leads to.
    path = path.rstrip(b"/")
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


def read_tree(path: bytes, _start: bytes) -> Steps:
    """Each entry, and after a file's as many bytes as it says. Sockets and devices are left out."""
    for name, status in walk(path, depth=0):
        if stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield entry_frame(name, path + b"/" + name, status)
        elif stat.S_ISREG(status.st_mode):
            yield from _read_file(name, path + b"/" + name)


def _read_file(name: bytes, path: bytes) -> Steps:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return
    try:
        yield entry_frame(name, path, status := os.fstat(fd))
        left = status.st_size
        while left:
            if not (data := os.read(fd, min(left, _CHUNK_BYTES))):
                raise Refusal(errors.INVALID_REQUEST, f"{shown(path)} shrank while it was read")
            left -= len(data)
            yield protocol.frame(protocol.CHUNK, data)
    finally:
        os.close(fd)
