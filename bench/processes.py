"""What processes cost, as the kernel counts it."""

import time
from collections.abc import Iterable
from pathlib import Path


def status_mib(pid: int, field: str) -> float:
    return _mib(Path(f"/proc/{pid}/status"), field)


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def pss_mib(pids: Iterable[int]) -> float:
    return sum(_mib(Path(f"/proc/{pid}/smaps_rollup"), "Pss") for pid in pids)


def percent_of_a_core(pids: Iterable[int], seconds: float) -> dict[int, float]:
    """Watches for `seconds`, and leaves out the processes that end meanwhile."""
    before = cpu_s(pids)
    time.sleep(seconds)
    return {pid: (now - before[pid]) / seconds * 100 for pid, now in cpu_s(before).items()}


def is_runnable(pid: int) -> bool:
    """Whether one of its threads is running, or waiting for a CPU."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    return any((each / "stat").read_text().rpartition(") ")[2][0] == "R" for each in threads)


def cpu_s(pids: Iterable[int]) -> dict[int, float]:
    found = {}
    for pid in pids:
        try:
            # The id of a process's CPU clock, as clock_getcpuclockid(3) makes it.
            found[pid] = time.clock_gettime(~pid << 3 | 2)
        except OSError:
            continue
    return found


def _mib(path: Path, field: str) -> float:
    return int(path.read_text().partition(f"\n{field}:")[2].split()[0]) / 1024
