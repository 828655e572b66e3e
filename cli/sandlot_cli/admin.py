"""`sandlot admin`: works on the database itself, so it needs no running api."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

from cyclopts import App, Parameter

from sandlot_cli import output
from sandlot_cli.errors import CliError
from sandlot_cli.stack import control_settings
from sandlot_shared.errors import Refusal
from sandlot_shared.settings import SettingsError
from sandlot_shared.store import (
    OUTAGES,
    Store,
    host_lists,
    open_store,
    projections,
    tenants,
    workers,
)

T = TypeVar("T")

DataDir = Annotated[Path | None, Parameter(help="The local stack's data folder.")]
Json = Annotated[bool, Parameter(negative="", help="Print JSON.")]

app = App(name="admin", help="Manage tenants, keys, lists of hosts and projections.")
tenant = App(name="tenant", help="Tenants, which see nothing of each other.")
key = App(name="key", help="API keys.")
hosts = App(name="hosts", help="Named lists of hosts, which a network policy names as @NAME.")
app.command(tenant)
app.command(hosts)
app.command(key)


@tenant.command(name="create")
def create_tenant(name: str, /, *, data_dir: DataDir = None, json: Json = False) -> None:
    """Add a tenant, unless it exists, and print its id."""
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,62}", name):
        raise CliError("a tenant's name is 1 to 63 letters, digits, dots, dashes or underscores")
    tenant_id = _with_store(data_dir, lambda store: tenants.ensure_tenant(store, name))
    if json:
        output.print_json({"id": tenant_id, "name": name})
    else:
        print(tenant_id)


@tenant.command(name="ls")
def list_tenants(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the tenants."""
    found = _with_store(data_dir, tenants.list_tenants)
    rows = [(each.id, each.name, output.age(each.created_at)) for each in found]
    _show(found, json, ("ID", "NAME", "CREATED"), rows)


@key.command(name="create")
def create_key(tenant: str, /, *, data_dir: DataDir = None, json: Json = False) -> None:
    """Print a new key for the tenant of this name. It cannot be shown again."""

    async def issue(store: Store) -> tenants.IssuedKey:
        return await tenants.issue_key(store, await tenants.find_tenant(store, tenant))

    issued = _with_store(data_dir, issue)
    if json:
        output.print_json(issued)
    else:
        print(issued.key)


@key.command(name="ls")
def list_keys(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the keys by their ids."""
    found = _with_store(data_dir, tenants.list_keys)
    rows = [
        (each.id, each.tenant, output.age(each.created_at), "revoked" if each.revoked_at else "")
        for each in found
    ]
    _show(found, json, ("ID", "TENANT", "CREATED", "STATE"), rows)


@key.command(name="revoke")
def revoke_key(key_id: str, /, *, data_dir: DataDir = None) -> None:
    """Refuse this key from the next request on."""
    _with_store(data_dir, lambda store: tenants.revoke_key(store, key_id))


@hosts.command(name="set")
def set_hosts(name: str, /, *entry: str, data_dir: DataDir = None) -> None:
    """Make or replace a list. Running sandboxes follow within seconds."""
    if not entry:
        raise CliError("give the list's entries, as in `sandlot admin hosts set code github.com`")
    print(*_with_store(data_dir, lambda store: host_lists.put(store, name.lstrip("@"), entry)))


@hosts.command(name="ls")
def list_hosts(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the lists."""
    found = _with_store(data_dir, host_lists.load)
    _show(found, json, ("NAME", "ENTRIES"), [(name, " ".join(found[name])) for name in found])


@hosts.command(name="rm")
def remove_hosts(name: str, /, *, data_dir: DataDir = None) -> None:
    """Delete a list. A policy that denies it then denies everything."""
    _with_store(data_dir, lambda store: host_lists.remove(store, name.lstrip("@")))


@app.command(name="workers")
def list_workers(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the workers, with what is reserved on each."""
    found = _with_store(data_dir, workers.list_workers)
    rows = [
        (
            each.id,
            "live" if each.live else "silent",
            f"{each.status.vmm} {each.status.vmm_version} ({each.status.accelerator})",
            f"{each.slots_used}/{each.status.slots}",
            f"{each.memory_used_mib}/{each.status.memory_mib} MiB",
            f"{each.status.pool_ready}/{each.status.pool_target}",
        )
        for each in found
    ]
    _show(found, json, ("ID", "STATE", "VMM", "SLOTS", "MEMORY", "POOL"), rows)


@app.command
def rebuild_projections(*, data_dir: DataDir = None) -> None:
    """Rebuild sandboxes, operations and capacity from the events. Changes wait meanwhile."""
    print(f"Rebuilt {_with_store(data_dir, projections.rebuild)} sandboxes from their events.")


def _show(
    found: object, json: bool, heading: tuple[str, ...], rows: Sequence[Sequence[str]]
) -> None:
    if json:
        output.print_json(found)
    else:
        output.print_table([heading, *rows])


def _with_store(data_dir: Path | None, work: Callable[[Store], Awaitable[T]]) -> T:
    async def run() -> T:
        store = await open_store(settings.database_url, settings.region, patience_s=0)
        try:
            return await work(store)
        finally:
            await store.close()

    try:
        settings = control_settings(data_dir)
        return asyncio.run(run())
    except (Refusal, SettingsError) as error:
        raise CliError(str(error)) from None
    except OUTAGES as error:
        raise CliError(f"the database is not answering: {error}") from None
