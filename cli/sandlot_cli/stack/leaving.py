"""`sandlot leave`: a drain that a worker's host asks for, with no access to the database."""

import os
import time

from sandlot_cli.errors import CliError
from sandlot_cli.stack.draining import with_a_vm
from sandlot_cli.stack.progress import Progress
from sandlot_shared.settings import HostSettings
from sandlot_worker.machines import HostError
from sandlot_worker.machines.layout import Layout
from sandlot_worker.status_files import StatusFiles

_POLL_S = 0.25
# For a service manager to bring a worker back.
_RESTART_S = 30


def leave(host: HostSettings, timeout_s: float) -> None:
    status_files, progress = StatusFiles(host.data_dir), Progress()
    began = seen_at = time.monotonic()
    while True:
        held, now = with_a_vm(host), time.monotonic()
        # One that is still starting, and holds nothing, need not be waited for.
        if (held or status_files.working.exists()) and _has_worker(host):
            seen_at = now
            status_files.leaving.touch()  # Again and again, as a worker that starts clears it.
            if status_files.empty.exists():
                return
        elif not held:
            return
        if now > min(began + timeout_s, seen_at + _RESTART_S):
            why = "the time is up" if seen_at == now else "no worker is at work here"
            raise CliError(f"not drained, with {len(held)} VMs left: {why}")
        progress.step(f"Moving sandboxes away: {len(held)} to go")
        time.sleep(_POLL_S)


def stay(host: HostSettings) -> None:
    status_files = StatusFiles(host.data_dir)
    for each in (status_files.leaving, status_files.empty):
        each.unlink(missing_ok=True)


def _has_worker(host: HostSettings) -> bool:
    try:
        os.close(Layout(host).lock())
    except HostError:
        return True
    return False
