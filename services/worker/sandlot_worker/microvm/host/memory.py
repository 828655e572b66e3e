"""How much memory the VMs can still take before the kernel has to kill something."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sandlot_worker.microvm.host.cgroups import Cgroup

# By cgroup version: the limit, the use, and the prefix of the totals in `memory.stat`.
_NAMES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


class Memory(NamedTuple):
    available_bytes: int
    total_bytes: int


def available_memory(parent: Cgroup) -> Memory:
    """The memory left on the host, or in a cgroup at or above `parent` if that has less."""
    meminfo = _figures(Path("/proc/meminfo"))
    host = Memory(meminfo["MemAvailable"] * 1024, meminfo["MemTotal"] * 1024)
    return min([host, *_limited_groups(parent, host.total_bytes)])


def charged_bytes(group: Cgroup) -> int:
    """The group's memory that the kernel cannot reclaim. 0 once the group is gone."""
    try:
        stat = _figures(Path(group.memory, "memory.stat"))
    except OSError:
        return 0
    return stat["rss" if group.version == 1 else "anon"] + stat["shmem"]


def _limited_groups(parent: Cgroup, host_bytes: int) -> Iterator[Memory]:
    limit_file, use_file, prefix = _NAMES[parent.version]
    for folder in (Path(parent.memory), *Path(parent.memory).parents):
        if not (folder / limit_file).exists():
            return
        limit = (folder / limit_file).read_text().strip()
        if limit != "max" and int(limit) < host_bytes:
            stat = _figures(folder / "memory.stat")
            # The kernel drops the page cache before it kills. Shared memory is not on these lists.
            cache_bytes = stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
            used_bytes = int((folder / use_file).read_text()) - cache_bytes
            yield Memory(int(limit) - used_bytes, int(limit))


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+):? +(\d+)", file.read_text())}
