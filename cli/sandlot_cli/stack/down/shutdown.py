"""`sandlot down`: stops a stack, whether or not its supervisor is still there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from sandlot_cli.errors import CliError
from sandlot_cli.output import warn
from sandlot_cli.stack.down import drain
from sandlot_cli.stack.host.processes import STOP_GRACE_S, Process
from sandlot_cli.stack.state import discovery
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.release import release_host


def down(data_dir: Path, purge: bool, force: bool) -> None:
    folder, runtime = DataFolder(data_dir), Runtime(data_dir)
    for other in sorted(folder.other_regions.glob("*")) if folder.marker() else ():
        down(other, purge, force)
    with folder.locked() if data_dir.is_dir() else nullcontext():
        ours, was_up = folder.marker() is not None, runtime.path.exists()
        # Stop it even if only the runtime folder exists: someone may have deleted its data folder.
        if purge and (ours or was_up):
            take_down(data_dir)
        elif ours or was_up:
            # With the data gone, there is nowhere to suspend to.
            suspend_and_take_down(data_dir, force=force or not ours)
        print(f"Stopped the stack in {data_dir}." if was_up else f"No stack runs in {data_dir}.")
        if purge and ours:
            folder.purge()
            print(f"Deleted {data_dir}.")
        elif purge and folder.is_foreign():
            raise CliError(f"not deleting {data_dir}: it is not a Sandlot data folder")


def suspend_and_take_down(data_dir: Path, *, force: bool = False) -> None:
    """Unless forced, leaves the stack running rather than lose a sandbox's memory."""
    runtime, marker = Runtime(data_dir), DataFolder(data_dir).marker()
    start = "`sandlot join`" if marker and marker.joined else "`sandlot up`"
    with _api_stopped(runtime):
        try:
            host = HostSettings(data_dir=str(data_dir))
            at_risk = drain.suspend_all(runtime, host, wait_for_builds=not force)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("the stack keeps running; `sandlot down` stops it")
            raise
        for sandbox_id, reason in at_risk.items():
            warn(f"cannot suspend {sandbox_id}: {reason}")
        if at_risk and not force:
            raise CliError(
                f"not stopping the stack. Fix that ({start} restarts what is missing) and run "
                "`sandlot down` again; --force stops anyway, and these keep only their disks"
            )
        take_down(data_dir)
    if at_risk:
        warn(f"after {start}, `sandlot wake --no-memory` boots these from their disks")


@contextmanager
def _api_stopped(runtime: Runtime) -> Iterator[None]:
    """Stops the api during the block, so that no call can wake a sandbox.

    The supervisor restarts it afterwards.
    """
    roster = runtime.roster()
    if roster is None or not roster.supervisor.is_alive():
        # Without a supervisor, nothing would restart the api if the stack stayed up.
        yield
        return
    runtime.hold("api", Process.of("down", os.getpid()))
    try:
        for process in roster.processes:
            if process.name == "api":
                process.stop(STOP_GRACE_S)
        yield
    finally:
        runtime.release("api")


def take_down(data_dir: Path) -> None:
    runtime = Runtime(data_dir)
    stop_processes(runtime)
    DataFolder(data_dir).note_store()
    # Only after the worker has stopped, or it would refill its pool.
    try:
        release_host(HostSettings(data_dir=str(data_dir)))
    except HostError as error:
        raise CliError(f"{error}\nFix that, then run `sandlot down` again") from None
    discovery.withdraw(data_dir)
    runtime.remove()


def stop_processes(runtime: Runtime) -> None:
    """Stops the supervisor and its processes. The VMs keep running."""
    if roster := runtime.roster():
        roster.supervisor.stop(STOP_GRACE_S * (len(roster.processes) + 1))
    # Read again: the supervisor may have replaced a process before it ended.
    if roster := runtime.roster():
        for process in reversed(roster.processes):
            process.stop(STOP_GRACE_S)
