"""Gives each command a cgroup, which holds all its processes and counts their OOM kills.

posix_spawn cannot place a child in a cgroup, so the agent itself sits in the cgroup that the next
command will inherit. It moves to a new one only if the last command still uses that one, so a
series of short commands creates and removes no cgroups.
"""

import os
import signal
from contextlib import suppress
from functools import cache

_ROOT = "/sys/fs/cgroup"
_COMMANDS = f"{_ROOT}/commands"
_MAX_THREADS = 64


class ProcessTree:
    """The processes of one command. `folder` is None once they have all gone."""

    def __init__(self, folder: str) -> None:
        self.folder: str | None = folder

    def pids(self) -> list[int]:
        return list(map(int, _read(f"{self.folder}/cgroup.procs").split()))

    def had_oom_kill(self) -> bool:
        return b"\noom_kill 0\n" not in _read(f"{self.folder}/memory.events")

    def cpu_time_us(self) -> int:
        with suppress(OSError):
            return int(_read(f"{self.folder}/cpu.stat").split()[1])
        return 0

    def has_work_pending(self) -> bool:
        """Whether a thread waits for a CPU or for the disk."""
        try:
            for thread in _read(f"{self.folder}/cgroup.threads").split()[:_MAX_THREADS]:
                status = _read(f"/proc/{int(thread)}/task/{int(thread)}/stat")
                if status.rpartition(b") ")[2][:1] in (b"R", b"D"):
                    return True
        except OSError:
            return self.folder is not None  # A thread has just ended.
        return False


class NestedTree(ProcessTree):
    """A command in a container. Its cgroup is in the container's, and is removed with that."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._folder = folder
        self._earlier_oom_kills = self._oom_kills()

    def add(self, pid: int) -> None:
        _write(f"{self._folder}/cgroup.procs", b"%d" % pid)

    def had_oom_kill(self) -> bool:
        return self._oom_kills() > self._earlier_oom_kills

    def _oom_kills(self) -> int:
        """The container counts them, since a cgroup with processes hands no controller down."""
        with suppress(OSError):
            events = _read(f"{os.path.dirname(self._folder)}/memory.events").split()
            return int(events[events.index(b"oom_kill") + 1])
        return 0


class Cgroups:
    def __init__(self) -> None:
        _write(f"{_ROOT}/cgroup.subtree_control", b"+memory")
        os.mkdir(_COMMANDS)
        _write(f"{_COMMANDS}/cgroup.subtree_control", b"+memory")
        self._made = 0
        self._folder = ""
        self._occupant: ProcessTree | None = None
        self._lingering: list[ProcessTree] = []
        self._enter_new_cgroup()

    def prepare_for_spawn(self) -> None:
        """Makes sure that the agent's next child shares its cgroup with nothing but the agent."""
        if self._occupant:
            self._enter_new_cgroup()

    def claim(self) -> ProcessTree:
        """Assigns the current cgroup to the child that was just started."""
        self._occupant = ProcessTree(self._folder)
        return self._occupant

    def adopt(self, pid: int) -> ProcessTree:
        """Moves a process into a new cgroup, without its present children."""
        folder = self._make_cgroup()
        with suppress(ProcessLookupError):
            _write(f"{folder}/cgroup.procs", b"%d" % pid)
        return ProcessTree(folder)

    def nest(self, parent: str) -> NestedTree:
        """Makes an empty cgroup in a container's, whose path is as in /proc/PID/cgroup."""
        self._made += 1
        os.mkdir(folder := f"{_ROOT}{parent}/command-{self._made}")
        return NestedTree(folder)

    def signal(self, tree: ProcessTree, number: int) -> None:
        if tree is self._occupant:
            self._enter_new_cgroup()
        if tree.folder is None:
            return
        # A nested tree may have gone with its container.
        with suppress(FileNotFoundError):
            if number == signal.SIGKILL:
                # Unlike a loop over pids, cgroup.kill cannot miss a process that forks meanwhile.
                _write(f"{tree.folder}/cgroup.kill", b"1")
                return
            for pid in tree.pids():
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def retire(self, tree: ProcessTree) -> None:
        """Call when a command's main process has exited. Its background children may live on."""
        if tree is self._occupant:
            if _read(f"{self._folder}/cgroup.procs") == b"1\n" and not tree.had_oom_kill():
                tree.folder = self._occupant = None
                return
            self._enter_new_cgroup()
        self._lingering.append(tree)

    def remove_empty(self) -> None:
        for tree in list(self._lingering):
            try:
                os.rmdir(str(tree.folder))
            except FileNotFoundError:
                pass
            except OSError:
                continue
            tree.folder = None
            self._lingering.remove(tree)

    def _make_cgroup(self) -> str:
        self._made += 1
        os.mkdir(folder := f"{_COMMANDS}/{self._made}")
        return folder

    def _enter_new_cgroup(self) -> None:
        folder = self._make_cgroup()
        _write(f"{folder}/cgroup.procs", b"0")
        self._folder = folder
        self._occupant = None


def move_to_root(pid: int) -> None:
    _write(f"{_ROOT}/cgroup.procs", b"%d" % pid)


@cache
def _root_folder() -> int:
    """Writes go through this, so that they also work while the agent has a container's root.

    The first one is at the boot.
    """
    return os.open(_ROOT, os.O_PATH)


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        text = b""
        while more := os.read(fd, 4096):
            text += more
        return text
    finally:
        os.close(fd)


def _write(path: str, value: bytes) -> None:
    fd = os.open(path.removeprefix(f"{_ROOT}/"), os.O_WRONLY, dir_fd=_root_folder())
    try:
        os.write(fd, value)
    finally:
        os.close(fd)
