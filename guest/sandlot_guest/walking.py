"""Goes through folders a little in each turn of the loop, so that other calls get theirs."""

import os
import stat
from collections.abc import Generator, Iterator

from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.errors import refusal_for
from sandlot_guest.places import Place

Steps = Generator[bytes, None, None]

_STEPS_PER_TURN = 64
_BYTES_PER_TURN = 128 * 1024


def walk(
    root: bytes, depth: int, *, past_closed: bool = False
) -> Iterator[tuple[bytes, os.stat_result]]:
    """What is below `root`, depth first and by name. A symlink is not followed."""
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
            if not past_closed:
                raise


class Stepper(Exchange):
    """Answers DONE, the frames that `steps` yields in the user's name, and DONE.

    The first step comes before all that, so that it can refuse the call.
    """

    def __init__(self, connection: Connection, place: Place, steps: Steps) -> None:
        self._connection, self._place, self._steps = connection, place, steps
        connection.exchange = self
        self._advance(DONE_FRAME)

    def on_writable(self) -> None:
        self._advance(b"")

    def release(self) -> None:
        self._steps.close()

    def _advance(self, frames: bytes) -> None:
        try:
            with self._place.acting:
                for _ in range(_STEPS_PER_TURN):
                    frames += next(self._steps)
                    if len(frames) >= _BYTES_PER_TURN:
                        break
        except StopIteration:
            self._connection.finish(frames + DONE_FRAME)
        except OSError as error:
            subject = error.filename if isinstance(error.filename, bytes) else self._place.path
            raise refusal_for(error, subject) from None
        else:
            self._connection.send(frames)
            self._connection.call_when_writable()
