"""Waits for, kills and measures host processes."""

import asyncio
import errno
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Self

from tenacity import retry, retry_if_exception, stop_after_delay, wait_exponential

from sandlot_shared.runtime.processes import ProcessId, ends_within, send_signal, stat_fields
from sandlot_worker.microvm.host.cgroups import Cgroup
from sandlot_worker.microvm.host.programs import HostError

_EXIT_TIMEOUT_S = 60
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Process:
    """A process that is held by a pidfd, so that a reused pid cannot be mistaken for it."""

    def __init__(
        self, pid: int, child: subprocess.Popen[bytes] | None = None, pidfd: int | None = None
    ) -> None:
        self.pid = pid
        self._child = child
        self._fd: int | None = os.pidfd_open(pid) if pidfd is None else pidfd

    @classmethod
    def find(cls, wanted: ProcessId) -> Self | None:
        pidfd = wanted.open()
        return None if pidfd is None else cls(wanted.pid, pidfd=pidfd)

    @property
    def exit_status(self) -> int | None:
        """None unless this worker started the process and it has exited. Negative for a signal."""
        return self._child.poll() if self._child else None

    def kill(self) -> None:
        if self._fd is not None:
            send_signal(self._fd, signal.SIGKILL)

    async def wait(self) -> None:
        if self._fd is None:
            return
        loop = asyncio.get_running_loop()
        exited = asyncio.Event()
        # A loop takes one reader for each descriptor, and there may be several waiters.
        fd = os.dup(self._fd)
        loop.add_reader(fd, exited.set)
        try:
            await exited.wait()
        finally:
            loop.remove_reader(fd)
            os.close(fd)

    def end(self) -> None:
        """Kills the process, blocks until it is gone, and closes the pidfd."""
        if self._fd is None:
            return
        self.kill()
        if not ends_within(self._fd, _EXIT_TIMEOUT_S):
            raise HostError(f"process {self.pid} outlived SIGKILL by {_EXIT_TIMEOUT_S} s")
        if self._child:
            self._child.wait()
        else:
            with suppress(ChildProcessError):
                os.waitid(os.P_PIDFD, self._fd, os.WEXITED | os.WNOHANG)
        self.close()

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


@retry(
    retry=retry_if_exception(lambda e: isinstance(e, OSError) and e.errno == errno.EBUSY),
    stop=stop_after_delay(10),
    wait=wait_exponential(0.002, max=0.2),
    reraise=True,
)
def remove_with_members(cgroup: Cgroup) -> None:
    """Kills the group's processes and removes it. Blocking.

    This also catches a VMM whose worker died before it could record the pid. A jailer that has not
    joined yet finds no group, and exits.
    """
    for pid in cgroup.members():
        with suppress(ProcessLookupError):
            process = Process(pid)
            try:
                if pid in cgroup.members():
                    process.end()
            finally:
                process.close()
    cgroup.remove()


def cpu_s(pid: int) -> float:
    """The CPU time that the process has used, or 0 if it is gone."""
    with suppress(FileNotFoundError, ProcessLookupError):
        fields = stat_fields(pid)
        return (int(fields[11]) + int(fields[12])) / _TICKS_PER_S
    return 0


def written_bytes(pid: int) -> int:
    """What the process has written to files, counted as it dirties pages. 0 if it is gone."""
    with suppress(FileNotFoundError, ProcessLookupError):
        (amount,) = re.findall(r"^write_bytes: (\d+)", Path(f"/proc/{pid}/io").read_text(), re.M)
        return int(amount)
    return 0
