"""The files through which a running program gets a command's script, input and output.

They are in memory, so a full disk does not stop a session. Root owns the folders, so the user
cannot swap a file for a link that the agent would follow.
"""

import itertools
import os
from contextlib import suppress

from sandlot_guest.accounts import Account
from sandlot_guest.commands.output import Stream
from sandlot_guest.sessions.programs import FOLDER

_numbers = itertools.count(1)


class Folder:
    def __init__(self, account: Account) -> None:
        self.path = b"%b/%d" % (FOLDER, next(_numbers))
        self._owner = account.uid, account.gid
        os.makedirs(self.path)

    def add_file(self, name: bytes, content: bytes) -> None:
        with open(path := self.path + b"/" + name, "wb", opener=_private) as file:
            file.write(content)
        os.chown(path, *self._owner)

    def add_fifo(self, name: bytes) -> tuple[int, int]:
        """Returns its two ends. While they are open, opening it by name does not block."""
        os.mkfifo(path := self.path + b"/" + name, 0o600)
        os.chown(path, *self._owner)
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)

    def add_outputs(self, streams: tuple[Stream, Stream]) -> None:
        for stream, name in zip(streams, (b"stdout", b"stderr"), strict=True):
            stream.connect(self.add_fifo(name))

    def read(self, name: bytes, most_bytes: int) -> bytes:
        with suppress(OSError), open(self.path + b"/" + name, "rb") as file:
            return file.read(most_bytes)
        return b""

    def remove(self) -> None:
        with suppress(OSError):
            for name in os.listdir(self.path):
                os.unlink(self.path + b"/" + name)
            os.rmdir(self.path)


def _private(path: bytes | str, flags: int) -> int:
    return os.open(path, flags, 0o600)
