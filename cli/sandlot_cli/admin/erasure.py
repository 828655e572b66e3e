"""The commands that erase a tenant, and show how far that has come."""

import asyncio
import sys
from contextlib import suppress
from typing import Annotated

from sandlot_cli import output
from sandlot_cli.admin.access import DataDir, Json
from sandlot_cli.admin.client import AdminClient, Unavailable, with_api
from sandlot_cli.admin.tenancy import tenant_path
from sandlot_cli.commands.options import flag
from sandlot_cli.errors import CliError
from sandlot_shared.protocol import wire

_POLL_S = 0.5


def remove_tenant(
    name: str,
    /,
    *,
    yes: Annotated[bool, flag("Do not ask for confirmation.", short="-y")] = False,
    detach: Annotated[bool, flag("Return once the tenant is shut out.", short="-d")] = False,
    data_dir: DataDir = None,
    json: Json = False,
) -> None:
    """Erase a tenant for good: its sandboxes, stored bytes, secrets, keys and history."""
    path = tenant_path(name)
    tenant_id, has_begun = with_api(data_dir, lambda api: _find(api, name))
    if not (yes or has_begun):
        _confirm(name, tenant_id)

    async def erase(api: AdminClient) -> wire.ErasureInfo:
        erasure = await api.call("DELETE", path, wire.ErasureInfo, confirm=tenant_id)
        return erasure if detach else await _follow(api, erasure)

    erasure = with_api(data_dir, erase)
    if json:
        output.print_json(erasure)
        return
    print(output.plain(f"{name}: {_progress(erasure)}"))
    for backup in erasure.backups:
        kept = "; its bytes stay in the store until that is released" * backup.keeps_bytes
        print(output.plain(f"the backup {backup.id} in {backup.location} still holds it{kept}"))
    print("backups from before now hold it until you delete their folders, also released ones")
    for worker_id in erasure.absent_workers:
        print(f"the worker {worker_id} is away, and deletes what it has when it returns")


def list_erasures(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the tenants that are being erased or have been, and what still holds their data."""
    found = with_api(data_dir, lambda api: api.all("/erasures", wire.ErasureInfo))
    rows = [
        (
            *(each.id, each.name, output.age(each.created_at), _progress(each)),
            ",".join(backup.id for backup in each.backups) or "-",
            ",".join(each.absent_workers) or "-",
        )
        for each in found
    ]
    output.show(found, json, ("ID", "NAME", "BEGUN", "STAGE", "BACKUPS", "ABSENT WORKERS"), rows)


async def _find(api: AdminClient, name: str) -> tuple[str, bool]:
    """The id of the tenant of this name, else of the last erased one, and whether it is that."""
    for each in await api.all("/tenants", wire.TenantInfo):
        if each.name == name:
            return each.id, False
    if erased := [e for e in await api.all("/erasures", wire.ErasureInfo) if e.name == name]:
        return erased[-1].id, True
    raise CliError(f"there is no tenant {name}")


def _confirm(name: str, tenant_id: str) -> None:
    if not sys.stdin.isatty():
        raise CliError(f"this erases the tenant {name} for good; confirm that with --yes")
    where = "in this region" if "@" in name else "in every region"
    warning = f"This erases {name} ({tenant_id}) {where}, and cannot be undone."
    print(f"{warning} Type its name to go on: ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip() != name:
        raise CliError("nothing was erased")


async def _follow(api: AdminClient, erasure: wire.ErasureInfo) -> wire.ErasureInfo:
    """The scheduler does the work, so an interruption here stops nothing."""
    shown = ""
    while erasure.stage not in ("done", "waiting_for_backups"):
        if (line := _progress(erasure)) != shown:
            print(output.plain(shown := line), file=sys.stderr, flush=True)
        await asyncio.sleep(_POLL_S)
        with suppress(Unavailable):
            erasure = await api.call("GET", f"/erasures/{erasure.id}", wire.ErasureInfo)
    return erasure


def _progress(erasure: wire.ErasureInfo) -> str:
    stage = erasure.stage.replace("_", " ")
    if erasure.stage == "stopping":
        return f"{stage} (sandboxes left: {erasure.sandboxes}, operations: {erasure.operations})"
    return f"{stage} ({erasure.error})" if erasure.error else stage
