"""Starts a process under another user, and finds and stops it again without being its parent."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from msgspec import Struct
from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# In an argument, this stands for the program's `folder`.
FOLDER = "{folder}"
STOP_GRACE_S = 20


class Identity(Struct, frozen=True):
    uid: int
    gid: int


# Debian reserves 65000 to 65533, so the stack needs no accounts and leaves none behind.
DATABASE_CLIENTS_GID = 65200
NATS_USER = Identity(65201, 65201)
API_USER = Identity(65202, DATABASE_CLIENTS_GID)
SCHEDULER_USER = Identity(65203, DATABASE_CLIENTS_GID)


class Program(Struct, frozen=True, kw_only=True):
    name: str
    argv: list[str]
    environ: dict[str, str] = {}
    user: Identity | None = None
    folder: str | None = None
    stop_signal: int = signal.SIGTERM.value

    def start(self, output: IO[bytes] | int, stdin: int = subprocess.DEVNULL) -> "Child":
        """The folder goes in as an open descriptor: its user may have no right to walk to it."""
        folders = [os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)] if self.folder else []
        place = f"/proc/self/fd/{folders[0]}" if folders else FOLDER
        argv = [word.replace(FOLDER, place) for word in self.argv]
        environ = {name: value.replace(FOLDER, place) for name, value in self.environ.items()}
        identity: dict[str, Any] = {}
        if self.user:
            identity = {"user": self.user.uid, "group": self.user.gid, "extra_groups": []}
        try:
            return subprocess.Popen(
                argv,
                env={"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", **environ},
                cwd="/",
                stdin=stdin,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=folders,
                start_new_session=True,
                umask=0o022,
                **identity,
            )
        finally:
            for descriptor in folders:
                os.close(descriptor)

    def run(self, stdin: str = "") -> tuple[int, str]:
        """Runs to the end, and gives the exit code and the output."""
        child = self.start(subprocess.PIPE, subprocess.PIPE)
        output, _ = child.communicate(stdin.encode())
        return child.returncode, output.decode(errors="replace").strip()


Child = subprocess.Popen[bytes]


class Process(Struct, frozen=True):
    """A pid with the moment of its birth, so that a reused pid is never taken for ours."""

    name: str
    pid: int
    birth: str | None
    stop_signal: int = signal.SIGTERM.value

    @classmethod
    def of(cls, name: str, pid: int, stop_signal: int = signal.SIGTERM.value) -> Self:
        return cls(name, pid, _birth(pid), stop_signal)

    def is_alive(self) -> bool:
        return self.birth is not None and _birth(self.pid) == self.birth

    def stop(self, grace_s: float) -> None:
        """Asks the process to end, kills it after `grace_s`, and returns once it is gone."""
        still_alive_after_grace = Retrying(
            retry=retry_if_result(bool),
            wait=wait_fixed(0.02),
            stop=stop_after_delay(grace_s),
            retry_error_callback=lambda _: True,
        )
        for number in (self.stop_signal, signal.SIGKILL):
            if self.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(self.pid, number)
                still_alive_after_grace(self.is_alive)


def _birth(pid: int) -> str | None:
    try:
        # The program's name comes before the last bracket, and may hold anything.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, threads, start_ticks = fields[0], int(fields[17]), int(fields[19])
    # The first thread is a zombie while others, which hold the sockets and locks, are still ending.
    if state in (b"Z", b"X") and threads <= 1:
        return None
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{start_ticks}"
