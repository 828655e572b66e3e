"""One cgroup for each VMM, on cgroup v1 or v2.

The groups have no parent group of their own, unless systemd owns the tree. A CPU weight counts only
among siblings, and a background VMM should yield to the services as well as to other VMMs.

This module imports only the standard library, so that a test can run it in a guest with v2.
"""

import errno
import fcntl
import os
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path

_CONTROLLERS = ("cpu", "memory", "pids")
_CPU_PERIOD_US = 100_000
_KERNEL_THREAD = 0x0020_0000

_PIT_GROUP = "sandlot-kvm-pit"
_PIT_CPUS = 0.5
# Taken to add a thread to the PIT group, or to remove the group.
_pit_lock = threading.Lock()

_SCOPE = "sandlot-vms.scope"
_SCOPE_OPTIONS = (
    *("--scope", "--quiet", "--collect", f"--unit={_SCOPE}", "--description=Sandlot's VMs"),
    *("--slice=-.slice", "--property=Delegate=yes", "--property=TasksMax=infinity"),
    # At a shutdown, systemd would otherwise end the VMs while the worker is suspending them.
    "--property=DefaultDependencies=no",
)


class Priority(Enum):
    """A CPU priority, as `cpu.shares` on v1 and `cpu.weight` on v2."""

    BACKGROUND = 2, 1
    """Only CPU time that nobody else wants."""
    NORMAL = 1024, 100
    URGENT = 8192, 800


@dataclass(frozen=True)
class Limits:
    memory_bytes: int
    cpus: float
    tasks: int


@dataclass(frozen=True)
class Cgroup:
    """A group's folder for each controller. On v2 all three are the same."""

    version: int
    cpu: str
    memory: str
    pids: str

    @property
    def folders(self) -> list[Path]:
        return [Path(folder) for folder in dict.fromkeys((self.cpu, self.memory, self.pids))]

    @property
    def join_files(self) -> list[Path]:
        """A process with one thread joins by writing 0 to each."""
        # Unlike cgroup.procs, `tasks` takes no lock that stalls every fork on the host.
        name = "tasks" if self.version == 1 else "cgroup.procs"
        return [folder / name for folder in self.folders]

    def child(self, name: str) -> "Cgroup":
        return Cgroup(
            self.version, f"{self.cpu}/{name}", f"{self.memory}/{name}", f"{self.pids}/{name}"
        )

    def create(self, limits: Limits) -> None:
        for folder in self.folders:
            folder.mkdir()
        _write(self.pids, "pids.max", limits.tasks)
        if self.version == 1:
            _write(self.memory, "memory.limit_in_bytes", limits.memory_bytes)
            _write_if_offered(self.memory, "memory.memsw.limit_in_bytes", limits.memory_bytes)
        else:
            _write(self.memory, "memory.max", limits.memory_bytes)
            _write_if_offered(self.memory, "memory.swap.max", 0)
        self._limit_cpus(self.cpu, limits.cpus)

    def put_in_shared_pit_group(self, pid: int) -> None:
        """The group is a sibling of the VMs' groups, and is removed with the last of them."""
        with _pit_lock, suppress(ProcessLookupError):
            self._pit_group.mkdir(exist_ok=True)
            self._limit_cpus(self._pit_group, _PIT_CPUS)
            _write(self._pit_group, "cgroup.procs", pid)

    def set_priority(self, priority: Priority) -> None:
        is_idle = priority == Priority.BACKGROUND
        # The kernel refuses a weight for an idle group.
        if _write_if_offered(self.cpu, "cpu.idle", int(is_idle)) and is_idle:
            return
        shares, weight = priority.value
        if self.version == 1:
            _write(self.cpu, "cpu.shares", shares)
        else:
            _write(self.cpu, "cpu.weight", weight)

    def members(self) -> set[int]:
        """The group's processes, without KVM's kernel threads, which end with their VMM."""
        pids: set[int] = set()
        for folder in self.folders:
            with suppress(FileNotFoundError):
                pids.update(map(int, (folder / "cgroup.procs").read_text().split()))
        return set(filter(_is_program, pids))

    def out_of_memory_kills(self) -> int:
        name = "memory.oom_control" if self.version == 1 else "memory.events"
        try:
            lines = Path(self.memory, name).read_text().splitlines()
        except FileNotFoundError:
            return 0
        return int(dict(line.split() for line in lines).get("oom_kill", 0))

    def remove(self) -> None:
        """Raises EBUSY while the group has members."""
        for folder in self.folders:
            with suppress(FileNotFoundError):
                folder.rmdir()
        with _pit_lock, suppress(OSError):
            self._pit_group.rmdir()

    @property
    def _pit_group(self) -> Path:
        return Path(self.cpu).with_name(_PIT_GROUP)

    def _limit_cpus(self, folder: str | Path, cpus: float) -> None:
        quota_us = int(cpus * _CPU_PERIOD_US)
        if self.version == 2:
            _write(folder, "cpu.max", f"{quota_us} {_CPU_PERIOD_US}")
            return
        # v1 refuses a quota above an ancestor's, which then is the tighter limit anyway.
        try:
            _write(folder, "cpu.cfs_quota_us", quota_us)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise


def parent_cgroup() -> Cgroup:
    """The parent of the VMMs' groups. On v1 it is the worker's own group.

    On v2 it is the root or a systemd scope. There, a group with processes cannot delegate
    controllers, and a service manager kills all below the worker's group when it restarts the
    worker. Under systemd the root cannot be used either, since each reload disables the controllers
    that no unit needs.
    """
    own = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own.update(dict.fromkeys(controllers.split(","), path))
    legacy: dict[str, str] = {}
    unified: Path | None = None
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields = line.split()
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind == "cgroup2":
            unified = unified or Path(mount_point)
        elif kind == "cgroup":
            for controller in set(options.split(",")).intersection(_CONTROLLERS):
                if (mine := Path(own[controller])).is_relative_to(root):
                    legacy[controller] = str(mount_point / mine.relative_to(root))
    if len(legacy) == len(_CONTROLLERS):
        return Cgroup(1, **legacy)
    if unified is None or not _listed(unified / "cgroup.controllers"):
        raise OSError(errno.ENOTSUP, "the cpu, memory and pids cgroup controllers are needed")
    if Path("/run/systemd/system").is_dir():
        unified, _ = _delegated_scope(unified)
    else:
        _hand_controllers_down(unified)
    return Cgroup(2, str(unified), str(unified), str(unified))


@cache
def _delegated_scope(root: Path) -> tuple[Path, subprocess.Popen[bytes]]:
    """Returns the host's scope for VMs, and a process that keeps it alive without any VM.

    systemd removes a scope once it is empty. The process reads a pipe, so it ends with the worker.
    """
    lock = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        exists = _scope_path() != ""
        keeper = subprocess.Popen(
            ["cat"] if exists else ["systemd-run", *_SCOPE_OPTIONS, "cat"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        assert keeper.stdin and keeper.stdout
        with suppress(BrokenPipeError):
            keeper.stdin.write(b"ready\n")
        # `cat` echoes the line once the scope exists.
        said = b""
        while (line := keeper.stdout.readline()) not in (b"ready\n", b""):
            said += line
        if not (line and (path := _scope_path())):
            keeper.communicate()
            why = said.decode(errors="replace").strip()
            raise OSError(errno.ENOTSUP, f"systemd gave no {_SCOPE} for the VMs: {why}")
        scope = root / path.lstrip("/")
        _hand_controllers_down(scope)
        _write(scope / "init", "cgroup.procs", keeper.pid)
        return scope, keeper
    finally:
        os.close(lock)


def _scope_path() -> str:
    """Empty if systemd has no such scope, or does not answer."""
    command = ["systemctl", "show", "--property=ControlGroup", "--value", _SCOPE]
    shown = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.defpath})
    return shown.stdout.strip()


def _is_program(pid: int) -> bool:
    try:
        after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return not int(after_name.split()[6]) & _KERNEL_THREAD


def _listed(file: Path) -> bool:
    return set(file.read_text().split()).issuperset(_CONTROLLERS)


def _hand_controllers_down(root: Path) -> None:
    if _listed(root / "cgroup.subtree_control"):
        return
    # A group must have no processes to delegate controllers. The exception is the host's real root,
    # which has no `cgroup.type`.
    if (root / "cgroup.type").exists():
        (root / "init").mkdir(exist_ok=True)
        for pid in (root / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                _write(root / "init", "cgroup.procs", pid)
    _write(root, "cgroup.subtree_control", " ".join(f"+{name}" for name in _CONTROLLERS))


def _write(folder: str | Path, name: str, value: int | str) -> None:
    Path(folder, name).write_text(str(value))


def _write_if_offered(folder: str, name: str, value: int) -> bool:
    offered = Path(folder, name).exists()
    if offered:
        _write(folder, name, value)
    return offered
