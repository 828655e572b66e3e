"""Names a process for good, and opens it as a pidfd, so that no signal reaches its pid's heir."""

import errno
import os
import select
import signal
from contextlib import suppress
from pathlib import Path
from typing import Self

from msgspec import Struct


class ProcessId(Struct, frozen=True):
    """Also across reboots."""

    pid: int
    start_ticks: int
    boot_id: str

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, int(stat_fields(pid)[19]), boot_id())

    def open(self) -> int | None:
        """A pidfd for the caller to close, unless the process is gone."""
        try:
            pidfd = os.pidfd_open(self.pid)
        except OSError as error:
            # The last two mean that the number is now a thread's.
            if error.errno in (errno.ESRCH, errno.EINVAL, errno.ENOENT):
                return None
            raise
        # Compared after opening: from then on the descriptor cannot come to mean another.
        with suppress(FileNotFoundError, ProcessLookupError):
            if self.of(self.pid) == self:
                return pidfd
        os.close(pidfd)
        return None


def stat_fields(pid: int) -> list[bytes]:
    """Those after the program's name, which may hold spaces and brackets."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].split()


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def send_signal(pidfd: int, number: int) -> None:
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, number)


def ends_within(pidfd: int, seconds: float) -> bool:
    """Blocks. It has ended once its last thread has, which frees its sockets and locks."""
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(seconds * 1000))
