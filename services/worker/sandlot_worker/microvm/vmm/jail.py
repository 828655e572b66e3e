"""Starts a VMM in a jail, with its own cgroup, namespaces and uid."""

import marshal
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sandlot_worker.microvm.architectures import host_architecture
from sandlot_worker.microvm.guest_image import GuestImage
from sandlot_worker.microvm.host.files import bounded_memory_file
from sandlot_worker.microvm.host.namespaces import inside
from sandlot_worker.microvm.host.processes import Process
from sandlot_worker.microvm.vmm.interface import ROOT_DRIVE, Spawned, VmResources

KERNEL_IN_JAIL = "/kernel"
INITRAMFS_IN_JAIL = "/initramfs"

_JAILER = Path(__file__).with_name("jailer.py")
_LOG_BYTES = 16 * 1024


@dataclass(frozen=True, kw_only=True)
class Jail:
    """The files that the process sees besides its drives, keyed by their paths in the jail."""

    root: Path
    read_only: Mapping[str, Path]
    writable: Mapping[str, Path] = field(default_factory=dict)
    devices: Sequence[str] = ()
    spare_bytes: int = 64 * 1024
    # Whether the command is itself a jailer, which changes root and drops privileges.
    entered_by_command: bool = False
    # A BPF program that applies beside the VMM's own filter.
    seccomp_filter: bytes = b""


def path_in_jail(drive: str) -> str:
    return "/disk" if drive == ROOT_DRIVE else f"/{drive}"


def boot_files(image: GuestImage) -> dict[str, Path]:
    return {KERNEL_IN_JAIL: image.kernel, INITRAMFS_IN_JAIL: image.initramfs}


def spawn_jailed(
    resources: VmResources,
    command: Sequence[str],
    jail: Jail,
    *,
    fds: Sequence[int] = (),
    stdin: int | None = None,
    stdout: int | None = None,
) -> Spawned:
    """Runs `command` through `jailer.py`. Blocking."""
    jail.root.mkdir(parents=True)
    drives = {ROOT_DRIVE: resources.disk, **resources.spare_drives}
    writable = {path_in_jail(name): path for name, path in drives.items()} | dict(jail.writable)
    for path in writable.values():
        os.chown(path, resources.network.uid, resources.network.uid)
    plan = {
        "cgroup_files": [str(path) for path in resources.cgroup.join_files],
        "root": str(jail.root),
        "spare_bytes": jail.spare_bytes,
        "read_only": {target: str(source) for target, source in jail.read_only.items()},
        "writable": {target: str(source) for target, source in writable.items()},
        "devices": list(jail.devices),
        "uid": None if jail.entered_by_command else resources.network.uid,
        "command": list(command),
        "seccomp_filter": jail.seccomp_filter,
        "sched_setattr": host_architecture().sched_setattr,
    }
    log_fd = bounded_memory_file("vmm-log", _LOG_BYTES)
    try:
        with inside("net", resources.network.namespace_fd), inside("pid"):
            # marshal is built in. Importing json would nearly double the jailer's start.
            child = subprocess.Popen(
                [sys.executable, "-I", "-S", _JAILER, marshal.dumps(plan).hex()],
                stdin=subprocess.DEVNULL if stdin is None else stdin,
                stdout=log_fd if stdout is None else stdout,
                stderr=log_fd,
                pass_fds=fds,
                start_new_session=True,
            )
        return Spawned(Process(child.pid, child), log_fd)
    except BaseException:
        os.close(log_fd)
        raise
