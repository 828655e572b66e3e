"""The commands that concern other regions."""

import asyncio
from typing import Annotated

from cyclopts import App, Parameter

from sandlot_cli import output
from sandlot_cli.admin.access import DataDir, Json
from sandlot_cli.admin.client import AdminClient, segment, with_api
from sandlot_cli.errors import CliError
from sandlot_cli.stack.progress import Progress
from sandlot_shared.protocol import wire

app = App(name="region", help="Empty this region, or declare another one lost.")

_WAIT_S = 300


@app.command(name="ls")
def list_regions(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the other regions, and how many of their sandboxes have a replica here."""
    found = with_api(data_dir, lambda api: api.all("/regions", wire.PeerRegion))
    rows = [(each.name, _state(each), str(each.replicas)) for each in found]
    output.show(found, json, ("REGION", "STATE", "REPLICAS"), rows)


def _state(region: wire.PeerRegion) -> str:
    return "lost" if region.lost else "reachable" if region.reachable else "silent"


@app.command
def lost(region: str, /, *, force: bool = False, data_dir: DataDir = None) -> None:
    """Declare another region lost, so that its sandboxes with a replica here can be woken here.

    Stop what is left of it first: a region that is only cut off goes on serving its sandboxes.

    Parameters
    ----------
    force
        Even if its address still answers.
    """
    path, body = f"/regions/{segment(region)}/lost", wire.DeclareLost(force)
    done = with_api(data_dir, lambda api: api.call("POST", path, wire.Takeover, body))
    print(f"{region} is lost. Sandboxes taken over: {done.replicas}.")


@app.command
def evacuate(
    *,
    to: Annotated[list[str], Parameter(negative=())],
    at_once: int = 4,
    data_dir: DataDir = None,
) -> None:
    """Move every tenant's sandboxes out of this region. It can be interrupted, and run again.

    Parameters
    ----------
    to
        Where to. If it is repeated, each sandbox goes to the first region that takes it.
    at_once
        How many are moved at a time.
    """
    if not 1 <= at_once <= 64:
        raise CliError("--at-once: must be from 1 to 64")
    evacuation = Evacuation(to, at_once)
    with_api(data_dir, evacuation.run)
    for sandbox_id, why in sorted(evacuation.staying.items()):
        output.warn(f"{sandbox_id} stays: {why}")
    print(f"Sandboxes moved: {evacuation.moved}.")
    if evacuation.staying:
        raise CliError(f"sandboxes that could not be moved: {len(evacuation.staying)}")


class Evacuation:
    def __init__(self, regions: list[str], at_once: int) -> None:
        self._regions = regions
        self._turns = asyncio.Semaphore(at_once)
        self._progress = Progress()
        self.moved = 0
        self.staying: dict[str, str] = {}

    async def run(self, api: AdminClient) -> None:
        """Goes on until only those are left that cannot move, since tenants may create more."""
        others = [each.name for each in await api.all("/regions", wire.PeerRegion)]
        if unknown := set(self._regions) - set(others):
            known = ", ".join(others) or "none"
            raise CliError(f"--to: there is no other region {min(unknown)}; there is {known}")
        while True:
            left = {each.id for each in await api.all("/sandboxes", wire.SandboxPlacement)}
            self.staying = {key: why for key, why in self.staying.items() if key in left}
            if not (untried := left - self.staying.keys()):
                return
            await asyncio.gather(*(self._move(api, each) for each in sorted(untried)))

    async def _move(self, api: AdminClient, sandbox_id: str) -> None:
        refusals = []
        async with self._turns:
            for region in self._regions:
                try:
                    await _move_to(api, sandbox_id, region)
                except CliError as error:
                    refusals.append(str(error))
                else:
                    self.moved += 1
                    self._progress.step(f"Moving sandboxes: {self.moved} so far")
                    return
        self.staying[sandbox_id] = "; ".join(refusals)


async def _move_to(api: AdminClient, sandbox_id: str, region: str) -> None:
    path, body = f"/sandboxes/{sandbox_id}/move", wire.MoveSandbox(region)
    while not (
        move := await api.call("POST", path, wire.Operation, body, wait=_WAIT_S)
    ).finished_at:
        pass
    if move.error:
        raise CliError(move.error.message)
