"""Starts a process under another user, and finds and stops it again without being its parent."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Self

from msgspec import Struct

from sandlot_shared.runtime.processes import ProcessId, ends_within, send_signal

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
    """How to start a process: its arguments, environment and user."""

    name: str
    argv: list[str]
    environ: dict[str, str] = {}
    user: Identity | None = None
    folder: str | None = None
    stop_signal: int = signal.SIGTERM.value

    def start(self, output: IO[bytes] | int, stdin: int = subprocess.DEVNULL) -> "Child":
        """Starts the program in a new session.

        Its folder is passed as an open descriptor, because its user may not be allowed to enter the
        folders above it.
        """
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
    """A process that was started, identified in a way that survives the reuse of its pid."""

    name: str
    pid: int
    id: ProcessId | None
    """None if the process had already exited when it was looked up."""
    stop_signal: int = signal.SIGTERM.value

    @classmethod
    def of(cls, name: str, pid: int, stop_signal: int = signal.SIGTERM.value) -> Self:
        try:
            return cls(name, pid, ProcessId.of(pid), stop_signal)
        except (FileNotFoundError, ProcessLookupError):
            return cls(name, pid, None, stop_signal)

    def is_alive(self) -> bool:
        with self._opened() as pidfd:
            return pidfd is not None and not ends_within(pidfd, 0)

    def stop(self, grace_s: float) -> None:
        """Asks the process to end, kills it after `grace_s`, and returns once it is gone."""
        with self._opened() as pidfd:
            for number in (self.stop_signal, signal.SIGKILL):
                if pidfd is not None and not ends_within(pidfd, 0):
                    send_signal(pidfd, number)
                    ends_within(pidfd, grace_s)

    @contextmanager
    def _opened(self) -> Iterator[int | None]:
        pidfd = self.id.open() if self.id else None
        try:
            yield pidfd
        finally:
            if pidfd is not None:
                os.close(pidfd)
