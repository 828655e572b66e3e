"""Walks folders a few steps in each turn of the loop, so that other calls are served in between."""

import os
import stat
from collections.abc import Generator, Iterator
from functools import partial

from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.errors import error_for
from sandlot_guest.files.durability import Commit, sync_paths
from sandlot_guest.files.location import Location

Steps = Generator[bytes, None, None]

_STEPS_PER_TURN = 64
_BYTES_PER_TURN = 128 * 1024


def walk(
    root: bytes, depth: int, *, skip_unreadable: bool = False
) -> Iterator[tuple[bytes, os.stat_result]]:
    """Yields everything below `root`, depth first and by name. Symlinks are not followed."""
    pending = [(name, 1) for name in sorted(os.listdir(root), reverse=True)]
    while pending:
        name, level = pending.pop()
        try:
            status = os.lstat(path := root + b"/" + name)
            yield name, status
            if stat.S_ISDIR(status.st_mode) and level != depth:
                children = sorted(os.listdir(path), reverse=True)
                pending += [(name + b"/" + child, level + 1) for child in children]
        except FileNotFoundError:
            continue
        except PermissionError:
            if not skip_unreadable:
                raise


class Stepper(Exchange):
    """Runs `steps` as the user, and sends DONE, the frames that it yields, and DONE.

    The first steps run before anything is sent, so that they can still refuse the call.
    """

    def __init__(self, connection: Connection, location: Location, steps: Steps) -> None:
        self._connection, self._location, self._steps = connection, location, steps
        connection.exchange = self
        self._advance(DONE_FRAME)

    def on_writable(self) -> None:
        self._advance(b"")

    def release(self) -> None:
        self._steps.close()

    def _advance(self, frames: bytes) -> None:
        try:
            with self._location.as_user:
                for _ in range(_STEPS_PER_TURN):
                    frames += next(self._steps)
                    if len(frames) >= _BYTES_PER_TURN:
                        break
        except StopIteration:
            if self._location.changed:
                flush = partial(sync_paths, self._location.changed)
                Commit(self._connection, flush, self._location.path, frames + DONE_FRAME)
            else:
                self._connection.finish(frames + DONE_FRAME)
        except OSError as error:
            subject = error.filename if isinstance(error.filename, bytes) else self._location.path
            raise error_for(error, subject) from None
        else:
            self._connection.send(frames)
            self._connection.call_when_writable()
