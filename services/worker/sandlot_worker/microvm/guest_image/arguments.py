"""The guest kernel's command line."""

import functools
import re
from pathlib import Path

from sandlot_worker.microvm.architectures import Architecture

_ALWAYS = (
    "quiet",
    "panic=-1",
    "cryptomgr.notests",
    "hostname=sandlot",
    "cgroup.memory=nosocket,nokmem",
    # Otherwise each command's session gets as much CPU as the agent, whatever its priority.
    "noautogroup",
    # A huge page is copied whole when a clone first writes to it, and snapshotted whole.
    "transparent_hugepage=madvise",
    # By default these two wake an idle guest three times a second.
    "sysctl.vm.compaction_proactiveness=0",
    "sysctl.vm.stat_interval=20",
    # Each CPU would keep tens of MiB of freed pages to itself, where they do not count as free.
    "sysctl.vm.percpu_pagelist_high_fraction=4096",
    # The kernel hands these to the agent as its environment. Without a fixed hash seed,
    # Python would ask for randomness before there is any.
    "PYTHONHOME=/usr",
    "PYTHONUTF8=1",
    "PYTHONHASHSEED=0",
)

_EMULATED = (
    # The emulator reuses translated code only at the same address.
    "norandmaps",
    # An emulated CPU pays for these defences on every system call, context switch and page.
    "mitigations=off",
    "init_on_alloc=0",
    "randomize_kstack_offset=off",
    # Likewise for pressure statistics, preemption points, and security modules without a policy.
    "psi=0",
    "preempt=none",
    "lsm=landlock,yama",
    # The watchdog would mistake a guest that a busy host starves for one that is locked up.
    "nowatchdog",
)


def kernel_arguments(architecture: Architecture, emulated: bool) -> str:
    arguments = [f"console={architecture.console_device}", *_ALWAYS, *architecture.kernel_arguments]
    if emulated:
        arguments += [*_EMULATED, *architecture.emulated_kernel_arguments]
        if architecture.has_tsc and (rate_khz := host_tsc_khz()):
            # On a busy host the guest fails to measure the rate itself, and its boot then hangs.
            arguments.append(f"tsc_early_khz={rate_khz}")
    return " ".join(arguments)


@functools.cache
def host_tsc_khz() -> int | None:
    """The TSC's rate. On x86-64, BogoMIPS is twice its MHz, while "cpu MHz" varies with load."""
    found = re.search(r"^bogomips\s*: ([\d.]+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return round(float(found[1]) * 500) if found else None
