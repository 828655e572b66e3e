"""Stops Firecracker at a failed disk request, before its guest learns of it.

Firecracker cannot pause and retry. It logs the failure, and then the same thread answers the guest
with an I/O error. So only its disk may log, and the log is a pipe on which the kernel signals that
thread as the line is written. The thread enters Firecracker's handler of fatal signals and never
returns from it: 1.16 waits there for the logger's lock, which the thread itself holds.

That thread serves all devices, so the guest gets no answer and sends no further packet. Firecracker
holds the pipe, so this needs no worker, and the line waits there for the next one.
"""

import asyncio
import errno
import fcntl
import os
import select
import signal
import struct
from collections.abc import Callable
from pathlib import Path

from sandlot_worker.microvm.vmm.interface import DiskError

LOG_OPTIONS = ("--level", "Error", "--module", "vmm::devices::virtio::block")

_F_SETOWN_EX = 15
_F_OWNER_TID = 0
_LINE_BYTES = 1000


def make_pipe(path: Path) -> int:
    """Creates the pipe for Firecracker's standard output.

    It is opened for reading too, because only a pipe's reader can ask for signals.
    """
    os.mkfifo(path)
    return os.open(path, os.O_RDWR)


def arm(fd: int, thread_id: int) -> None:
    """Has the kernel signal the thread whenever something is written to the pipe."""
    fcntl.fcntl(fd, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, thread_id))
    # As the first process of its namespace, Firecracker gets only the signals that it handles.
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGHUP)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)


class DiskErrorTrap:
    """The worker's end of the pipe."""

    def __init__(self, path: Path, on_error: Callable[[], None]) -> None:
        self._on_error = on_error
        self._error: DiskError | None = None
        self._loop = asyncio.get_running_loop()
        self._fd: int | None = None
        # A VM that an older worker started has no such pipe.
        if path.exists():
            self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            self._loop.add_reader(self._fd, self.error)

    def error(self) -> DiskError | None:
        # Poll first, because a read also sends the signal, even if it finds nothing.
        if self._fd is not None and _is_readable(self._fd):
            line = os.read(self._fd, _LINE_BYTES).decode(errors="replace").partition("\n")[0]
            self._error = DiskError(
                out_of_space=any(f"code: {code}," in line for code in (errno.ENOSPC, errno.EDQUOT)),
                message="".join(filter(str.isprintable, line.rpartition("] ")[2])),
            )
            self.close()
            self._on_error()
        return self._error

    def close(self) -> None:
        if self._fd is not None:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._fd = None


def _is_readable(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(0))
