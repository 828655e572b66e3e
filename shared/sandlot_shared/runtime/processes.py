"""Identifies a process and opens it as a pidfd, so that no signal reaches a reused pid."""

import errno
import os
import select
import signal
from contextlib import suppress
from pathlib import Path
from typing import Self

from msgspec import Struct


class ProcessId(Struct, frozen=True):
    """Identifies one process, even after its pid is reused or the host reboots."""

    pid: int
    start_ticks: int
    boot_id: str

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, int(stat_fields(pid)[19]), boot_id())

    def open(self) -> int | None:
        """Returns a pidfd, which the caller must close, or None if the process is gone."""
        try:
            pidfd = os.pidfd_open(self.pid)
        except OSError as error:
            # EINVAL and ENOENT mean that the pid now belongs to a thread.
            if error.errno in (errno.ESRCH, errno.EINVAL, errno.ENOENT):
                return None
            raise
        # Compare after opening, because an open pidfd always refers to the same process.
        with suppress(FileNotFoundError, ProcessLookupError):
            if self.of(self.pid) == self:
                return pidfd
        os.close(pidfd)
        return None


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the program's name, which may hold spaces and brackets."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].split()


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def send_signal(pidfd: int, number: int) -> None:
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, number)


def ends_within(pidfd: int, seconds: float) -> bool:
    """Blocks until the process's last thread has exited, which frees its sockets and locks.

    Returns False on timeout.
    """
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(seconds * 1000))
