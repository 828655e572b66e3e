"""The commands that concern workers."""

import asyncio
import os

from sandlot_cli import output
from sandlot_cli.admin.access import DataDir, Json, with_store
from sandlot_cli.errors import CliError
from sandlot_cli.stack.control import control_settings
from sandlot_cli.stack.invitation import make_invitation
from sandlot_cli.stack.progress import Progress
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.store import Store, sandboxes, workers

_POLL_S = 0.25
# For the scheduler to place a wake, after which one that still waits has found no room.
_PLACEMENT_S = 3


def list_workers(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the workers, with what is reserved on each."""
    found = with_store(data_dir, workers.list_workers)
    rows = [
        (
            each.id,
            ("draining" if each.draining else "live") if each.live else "silent",
            f"{each.status.vmm} {each.status.vmm_version} ({each.status.accelerator})",
            f"{each.slots_used}/{each.status.slots}",
            f"{each.memory_used_mib}/{each.status.memory_mib} MiB",
            f"{each.status.pool_ready}/{each.status.pool_target}" if each.live else "-",
        )
        for each in found
    ]
    output.show(found, json, ("ID", "STATE", "VMM", "SLOTS", "MEMORY", "POOL"), rows)


def invite(worker: str, /, *, data_dir: DataDir = None) -> None:
    """Print what `sandlot join` needs to run the worker of this id. It opens nothing else.

    Needs SANDLOT_NATS_ACCOUNT_SEED_FILE and SANDLOT_STORE_URL.
    """
    print(make_invitation(control_settings(data_dir), worker, os.environ))


def drain(
    worker: str, /, *, undo: bool = False, timeout: float = 3600, data_dir: DataDir = None
) -> None:
    """Move a worker's sandboxes to others, with their memory, and give it no new ones.

    Parameters
    ----------
    undo
        Let it take sandboxes again.
    timeout
        Stop waiting after so many seconds. The drain goes on.
    """

    async def run(store: Store) -> None:
        await workers.set_draining(store, worker, not undo)
        if undo:
            return
        try:
            async with asyncio.timeout(timeout):
                moved = await _until_empty(store, worker)
                await _until_settled(store, moved)
        except TimeoutError:
            raise CliError(f"{worker} is not drained yet; see `sandlot events`") from None

    with_store(data_dir, run)
    print(f"{worker} takes sandboxes again." if undo else f"{worker} is drained.")


def forget(worker: str, /, *, data_dir: DataDir = None) -> None:
    """Take a worker that has gone for good off the list."""
    with_store(data_dir, lambda store: workers.forget(store, worker))


async def _until_empty(store: Store, worker_id: str) -> set[str]:
    progress, seen = Progress(), set[str]()
    while held := await sandboxes.reserved_on(store, worker_id):
        seen |= {each.id for each in held}
        progress.step(f"Moving sandboxes: {len(held)} to go")
        await asyncio.sleep(_POLL_S)
    return seen


async def _until_settled(store: Store, sandbox_ids: set[str]) -> None:
    """Says which of them do not run now, and why."""
    await asyncio.sleep(_PLACEMENT_S * bool(sandbox_ids))
    for sandbox_id in sorted(sandbox_ids):
        while _is_starting(sandbox := await sandboxes.load(store, sandbox_id)):
            await asyncio.sleep(_POLL_S)
        if sandbox.state == "suspended":
            until = "a worker has room" if sandbox.waiting else "it is woken"
            output.warn(f"{sandbox_id} is suspended until {until}")
        elif sandbox.state == "failed" and sandbox.failure:
            output.warn(f"{sandbox_id} has failed: {sandbox.failure.message}")


def _is_starting(sandbox: Sandbox) -> bool:
    return sandbox.active is not None and sandbox.active.is_rescue
