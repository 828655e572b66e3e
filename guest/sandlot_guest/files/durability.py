"""Delays the answer to a file change until the change is on the disk.

A flush can take many seconds, so a child process waits for it while the agent keeps serving. A
thread would not work, because every change of the agent's uid would wait for that thread.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from select import EPOLLIN

from sandlot_guest import linux
from sandlot_guest.cgroups import move_to_root
from sandlot_guest.connection import Connection, Exchange
from sandlot_guest.errors import error_for

_MAX_FD = 2**31 - 1


class Commit(Exchange):
    """Runs `work` in a child that keeps only the descriptor `fd`, then ends the call with `answer`.

    The child is not stopped if the host hangs up, so no file is left half overwritten.
    """

    def __init__(
        self,
        connection: Connection,
        work: Callable[[], None],
        path: bytes,
        answer: bytes,
        fd: int = 2,
    ) -> None:
        self._connection, self._path, self._answer = connection, path, answer
        try:
            self._result_fd = _start_child(work, fd)
        except OSError as error:
            raise error_for(error, path) from None
        self._earlier, connection.exchange = connection.exchange, self
        connection.loop.watch(self._result_fd, EPOLLIN, self._on_result)

    def release(self) -> None:
        self._connection.loop.unwatch(self._result_fd)
        os.close(self._result_fd)
        if self._earlier:
            self._earlier.release()

    def _on_result(self, _events: int) -> None:
        try:
            # A child that was killed has written nothing.
            number = int(os.read(self._result_fd, 16) or errno.ECANCELED)
        except BlockingIOError:
            return
        if number:
            failure = error_for(OSError(number, ""), self._path)
            self._connection.refuse(failure.code, failure.message)
        else:
            self._connection.finish(self._answer)


def sync_file(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Files in /proc and the like cannot be synced.
            raise


def sync_paths(paths: Iterable[bytes]) -> None:
    """Flushes each file, and each folder's entries."""
    for path in paths:
        try:
            mode = os.stat(path).st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                os.sync()  # Opening it would disturb a FIFO's writer or a device.
                continue
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            os.sync()  # The path was moved meanwhile, or its file system denies root.
            continue
        sync_file(fd)
        os.close(fd)


def sync_filesystems(folders: Iterable[bytes]) -> None:
    """Flushes each file system that holds one of the folders, once."""
    try:
        for folder in {os.stat(each).st_dev: each for each in folders}.values():
            linux.syncfs(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        os.sync()


def _start_child(work: Callable[[], None], kept_fd: int) -> int:
    """Gives a pipe on which the child writes its errno, or 0."""
    reading, writing = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    try:
        if (pid := os.fork()) == 0:
            _run_child(work, kept_fd, writing)
        # The child inherited the agent's cgroup, where a signal for a command would reach it too.
        move_to_root(pid)
    except OSError:
        os.close(reading)
        raise
    finally:
        os.close(writing)
    return reading


def _run_child(work: Callable[[], None], kept_fd: int, result_fd: int) -> None:
    try:
        # Close inherited descriptors, or this child would keep pipes and connections open.
        low, high = sorted((kept_fd, result_fd))
        for first, last in ((3, low), (low + 1, high), (high + 1, _MAX_FD)):
            os.closerange(first, last)
        work()
        os.write(result_fd, b"0")
    except OSError as error:
        os.write(result_fd, b"%d" % (error.errno or errno.EIO))
    finally:
        os._exit(0)
