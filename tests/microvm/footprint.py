"""What a data folder holds of the host. Other VMs may run beside it, and are not counted."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from sandlot_cli.stack.host.processes import Process
from sandlot_worker.microvm.layout import Layout


def processes(settings):
    """Those with a disk of this data folder mounted in their jail, found without its records."""
    datastore = os.stat(Layout(settings).datastore).st_dev
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            on_datastore = os.stat(f"/proc/{pid}/root/disk").st_dev == datastore
            if on_datastore and os.path.ismount(Layout(settings).datastore):
                found.add(int(pid))
    return found


def descriptors():
    """This process's handles on namespaces, taps and processes."""
    targets = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    marks = ("net:[", "/dev/net/tun", "pidfd", "vmm-log")
    return sorted(target for target in targets if any(mark in target for mark in marks))


def footprint(settings):
    layout = Layout(settings)
    folders = (
        layout.machines,
        layout.disks,
        layout.drafts,
        layout.parents,
        layout.layer_cache.drafts,
    )
    return processes(settings), descriptors(), [sorted(os.listdir(folder)) for folder in folders]


def mounts_and_loop_devices(settings):
    devices = subprocess.run(["losetup", "--list"], capture_output=True, text=True, check=True)
    lines = (Path("/proc/self/mountinfo").read_text() + devices.stdout).splitlines()
    return [line for line in lines if settings.data_dir in line]


def is_alive(pid):
    return Process.of("vmm", pid).is_alive()
