"""`sandlot leave`: a drain that a worker's host asks for, with no access to the database."""

import os
import time

from sandlot_cli.errors import CliError
from sandlot_cli.stack.down.drain import running_vms
from sandlot_cli.stack.progress import Progress
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.control.status_files import StatusFiles
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.layout import Layout

_POLL_S = 0.25
# Time for a service manager to restart the worker.
_RESTART_S = 30


def drain_host(host: HostSettings, timeout_s: float) -> None:
    status_files, progress = StatusFiles(host.data_dir), Progress()
    began = seen_at = time.monotonic()
    while True:
        held, now = running_vms(host), time.monotonic()
        # There is no need to wait for a worker that is still starting and has no VMs.
        if (held or status_files.working.exists()) and _has_worker(host):
            seen_at = now
            # Touch it on every pass, because a worker clears it when it starts.
            status_files.leaving.touch()
            if status_files.empty.exists():
                return
        elif not held:
            return
        if now > min(began + timeout_s, seen_at + _RESTART_S):
            why = "the time is up" if seen_at == now else "no worker is at work here"
            raise CliError(f"not drained, with {len(held)} VMs left: {why}")
        progress.step(f"Moving sandboxes away: {len(held)} to go")
        time.sleep(_POLL_S)


def cancel_leave(host: HostSettings) -> None:
    status_files = StatusFiles(host.data_dir)
    for each in (status_files.leaving, status_files.empty):
        each.unlink(missing_ok=True)


def _has_worker(host: HostSettings) -> bool:
    try:
        os.close(Layout(host).lock())
    except HostError:
        return True
    return False
