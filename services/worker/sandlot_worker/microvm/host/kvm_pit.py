"""Limits the CPU use of the kernel threads that deliver x86 guests' timer (PIT) interrupts.

KVM starts one for each Firecracker VM, in the root cgroup, and a guest can keep it busy. Its name
ends in the VMM's pid as the VMM sees it, which is 1 in every jail. So a thread cannot be matched
with its VM, and all share one group. Linux guests do not need the PIT once they have booted.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import structlog

from sandlot_shared.runtime.processes import stat_fields
from sandlot_worker.microvm.host.cgroups import Cgroup

_NAME = "kvm-pit/1\n"
_KTHREADD = Path("/proc/2")
_START_TIME = 19

log = structlog.get_logger()


def limit_pit_threads(vm_group: Cgroup, vmm_pid: int) -> None:
    """Runs in the background, since a move between cgroups can take longer than a restore."""
    asyncio.get_running_loop().run_in_executor(None, _limit, vm_group, vmm_pid)


def _limit(vm_group: Cgroup, vmm_pid: int) -> None:
    try:
        for pid in _started_since(vmm_pid):
            vm_group.put_in_shared_pit_group(pid)
    except OSError as error:
        log.warning("could not limit a VM's kvm-pit thread", why=str(error))


def _started_since(vmm_pid: int) -> Iterator[int]:
    try:
        # In a pid namespace of its own, the worker sees no kernel threads.
        if (_KTHREADD / "comm").read_text() != "kthreadd\n":
            return
        since = int(stat_fields(vmm_pid)[_START_TIME])
    except (FileNotFoundError, ProcessLookupError):
        return
    # They are listed from the oldest to the newest.
    for pid in map(int, reversed((_KTHREADD / "task/2/children").read_text().split())):
        with suppress(FileNotFoundError, ProcessLookupError):
            if int(stat_fields(pid)[_START_TIME]) < since:
                return
            if Path(f"/proc/{pid}/comm").read_text() == _NAME:
                yield pid
