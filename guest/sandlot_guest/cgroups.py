"""A cgroup for each command: it holds the whole tree, and counts its OOM kills.

posix_spawn cannot place a child in a cgroup, so the agent waits in the one that the next command
is to inherit. It moves on only when that one is still in use, which spares a run of short
commands the making and removing of cgroups.
"""

import os
import signal
from contextlib import suppress

_ROOT = "/sys/fs/cgroup"
_COMMANDS = f"{_ROOT}/commands"


class Tree:
    """The processes of one command. `folder` is None once they have all gone."""

    def __init__(self, folder: str) -> None:
        self.folder: str | None = folder

    def had_oom_kill(self) -> bool:
        return b"\noom_kill 0\n" not in _read(f"{self.folder}/memory.events")


class Cgroups:
    def __init__(self) -> None:
        _write(f"{_ROOT}/cgroup.subtree_control", b"+memory")
        os.mkdir(_COMMANDS)
        _write(f"{_COMMANDS}/cgroup.subtree_control", b"+memory")
        self._made = 0
        self._folder = ""
        self._tenant: Tree | None = None
        self._lingering: list[Tree] = []
        self._move_on()

    def make_room(self) -> None:
        """Afterwards the agent's next child is alone with it in a cgroup."""
        if self._tenant:
            self._move_on()

    def claim(self) -> Tree:
        """The tree of the child that was just started."""
        self._tenant = Tree(self._folder)
        return self._tenant

    def signal(self, tree: Tree, number: int) -> None:
        if tree is self._tenant:
            self._move_on()
        if tree.folder is None:
            return
        if number == signal.SIGKILL:
            # Unlike a loop over pids, this cannot be outrun by a fork.
            _write(f"{tree.folder}/cgroup.kill", b"1")
            return
        for pid in _read(f"{tree.folder}/cgroup.procs").split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), number)

    def retire(self, tree: Tree) -> None:
        """The command's main process has exited. Its background children may live on."""
        if tree is self._tenant:
            if _read(f"{self._folder}/cgroup.procs") == b"1\n" and not tree.had_oom_kill():
                tree.folder = self._tenant = None
                return
            self._move_on()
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

    def _move_on(self) -> None:
        self._made += 1
        folder = f"{_COMMANDS}/{self._made}"
        os.mkdir(folder)
        _write(f"{folder}/cgroup.procs", b"0")
        self._folder = folder
        self._tenant = None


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
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, value)
    finally:
        os.close(fd)
