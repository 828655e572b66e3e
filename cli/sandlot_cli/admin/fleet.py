"""The commands that concern workers."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from sandlot_cli import output
from sandlot_cli.admin.access import DataDir, Json, control_settings, with_store
from sandlot_cli.admin.client import AdminClient, Unavailable, segment, with_api
from sandlot_cli.deploy.invitation import make_invitation, print_invitation
from sandlot_cli.errors import CliError
from sandlot_cli.stack.progress import Progress
from sandlot_shared.domain.placement import Worker
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import revocations

T = TypeVar("T")

_POLL_S = 0.25
# Time for the scheduler to place a wake. A sandbox that still waits after this has found no room.
_PLACEMENT_S = 3


def list_workers(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the workers, with what is reserved on each."""
    found = with_api(data_dir, lambda api: api.all("/workers", Worker))
    rows = [
        (
            each.id,
            _state(each),
            f"{each.status.vmm} {each.status.vmm_version} ({each.status.accelerator})",
            f"{each.slots_used}/{each.status.slots}",
            f"{each.memory_used_mib}/{each.status.memory_mib} MiB",
            f"{each.disk_used_mib}/{each.status.disk_mib or '-'} MiB",
            f"{each.status.pool_ready}/{each.status.pool_target}" if each.live else "-",
        )
        for each in found
    ]
    output.show(found, json, ("ID", "STATE", "VMM", "SLOTS", "MEMORY", "DISK", "POOL"), rows)


def _state(worker: Worker) -> str:
    if not worker.live:
        return "silent"
    if worker.draining:
        return "draining"
    health = worker.status.health
    return f"short of {health.pressure}" if health and health.pressure else "live"


def invite(worker: str, /, *, data_dir: DataDir = None) -> None:
    """Print the invitation that `sandlot join` needs. It is valid for this worker alone.

    Needs SANDLOT_NATS_ACCOUNT_SEED_FILE and SANDLOT_STORE_URL. If the worker was forgotten or
    revoked, its host joins under a new id, such as WORKER--2.
    """
    worker_id = with_store(data_dir, lambda store: revocations.usable_worker_id(store, worker))
    print_invitation(make_invitation(control_settings(data_dir), worker_id, os.environ))
    if worker_id != worker:
        output.warn(f"{worker} is revoked, so its host will join as {worker_id}")


def drain(
    worker: str, /, *, undo: bool = False, timeout: float = 3600, data_dir: DataDir = None
) -> None:
    """Move a worker's sandboxes to others, with their memory, and give it no new ones.

    Builds that run there are waited for.

    Parameters
    ----------
    undo
        Let it take sandboxes again.
    timeout
        Stop waiting after so many seconds. The drain goes on.
    """

    async def run(api: AdminClient) -> None:
        await api.send("POST", f"/workers/{segment(worker)}/{'undrain' if undo else 'drain'}")
        if undo:
            return
        try:
            async with asyncio.timeout(timeout):
                moved = await _until_empty(api, worker)
                await _until_settled(api, moved)
        except TimeoutError:
            raise CliError(f"{worker} is not drained yet; see `sandlot events`") from None

    with_api(data_dir, run)
    print(f"{worker} takes sandboxes again." if undo else f"{worker} is drained.")


def forget(worker: str, /, *, data_dir: DataDir = None) -> None:
    """Take a worker that has gone for good off the list, and revoke its invitation."""
    with_api(data_dir, lambda api: api.send("DELETE", f"/workers/{segment(worker)}"))


def revoke(worker: str, /, *, data_dir: DataDir = None) -> None:
    """Shut a worker out for good. Its sandboxes are lost, so drain one that you still trust."""

    async def run(api: AdminClient) -> None:
        listed = [each.id for each in await api.all("/workers", Worker)]
        if worker not in listed:
            stem = revocations.stem_of(worker)
            if others := [each for each in listed if revocations.stem_of(each) == stem]:
                output.warn(
                    f"{worker}'s host is listed as {others[-1]}, which this does not revoke"
                )
            else:
                output.warn(f"no worker {worker} has joined")
        await api.send("POST", f"/workers/{segment(worker)}/revoke")

    with_api(data_dir, run)
    print(f"{worker} is revoked.")


async def _until_empty(api: AdminClient, worker_id: str) -> set[str]:
    progress, seen = Progress(), set[str]()
    path = f"/workers/{segment(worker_id)}/sandboxes"
    while held := await _patiently(lambda: api.all(path, wire.SandboxPlacement)):
        seen |= {each.id for each in held}
        progress.step(f"Moving sandboxes: {len(held)} to go")
        await asyncio.sleep(_POLL_S)
    # A build cannot move, so the worker is empty only once its builds have ended.
    builds = f"/workers/{segment(worker_id)}/builds"
    while building := await _patiently(lambda: api.all(builds, wire.BuildPlacement)):
        names = sorted({each.template for each in building})
        progress.step(f"Waiting for the builds of {', '.join(names)}")
        await asyncio.sleep(_POLL_S)
    return seen


async def _until_settled(api: AdminClient, sandbox_ids: set[str]) -> None:
    """Waits for the moved sandboxes to start, and warns of each that does not run."""
    await asyncio.sleep(_PLACEMENT_S * bool(sandbox_ids))
    for sandbox_id in sorted(sandbox_ids):
        load = partial(api.call, "GET", f"/sandboxes/{sandbox_id}", wire.SandboxPlacement)
        while (sandbox := await _patiently(load)).is_moving:
            await asyncio.sleep(_POLL_S)
        if sandbox.state == "suspended":
            until = "a worker has room" if sandbox.is_waiting else "it is woken"
            output.warn(f"{sandbox_id} is suspended until {until}")
        elif sandbox.state == "failed" and sandbox.failure:
            output.warn(f"{sandbox_id} has failed: {sandbox.failure}")


async def _patiently(ask: Callable[[], Awaitable[T]]) -> T:
    """A drain can take long, and goes on while an api restarts."""
    while True:
        with suppress(Unavailable):
            return await ask()
        await asyncio.sleep(1)
