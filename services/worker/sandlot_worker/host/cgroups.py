"""One cgroup for each VMM, on cgroup v1 or v2.

The groups have no common parent of ours. A low weight counts only among siblings, and a
background VMM has to yield to the services as well as to other VMMs.

This module needs the standard library alone, so that a test can run it in a guest with v2.
"""

import errno
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

_CONTROLLERS = ("cpu", "memory", "pids")
_CPU_PERIOD_US = 100_000
_KERNEL_THREAD = 0x0020_0000


class Priority(Enum):
    """The shares on v1, and the weight on v2."""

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
    """The folder of each controller. On v2 they are one and the same."""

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
        quota_us = int(limits.cpus * _CPU_PERIOD_US)
        _write(self.pids, "pids.max", limits.tasks)
        if self.version == 1:
            _write(self.memory, "memory.limit_in_bytes", limits.memory_bytes)
            _write_if_offered(self.memory, "memory.memsw.limit_in_bytes", limits.memory_bytes)
            # v1 refuses a quota above an ancestor's, which then is the tighter limit anyway.
            try:
                _write(self.cpu, "cpu.cfs_quota_us", quota_us)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        else:
            _write(self.memory, "memory.max", limits.memory_bytes)
            _write_if_offered(self.memory, "memory.swap.max", 0)
            _write(self.cpu, "cpu.max", f"{quota_us} {_CPU_PERIOD_US}")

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
        """Not the kernel's threads, which KVM puts here and which end with their VMM."""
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


def parent_cgroup() -> Cgroup:
    """Where VMMs' groups go: on v1 under this process's own, on v2 under the root.

    On v2 a group with processes cannot hand controllers down, and a service manager would kill
    whatever is below the worker's group when it restarts the worker.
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
    _hand_controllers_down(unified)
    return Cgroup(2, str(unified), str(unified), str(unified))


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
    # Only the host's true root has no type. A container's root must be emptied first.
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
