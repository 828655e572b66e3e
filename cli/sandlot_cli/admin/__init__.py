"""`sandlot admin`: works on the database itself, so it needs no running api."""

import re

import msgspec
from cyclopts import App

from sandlot_cli import output
from sandlot_cli.admin import deployment, fleet, history, kubernetes
from sandlot_cli.admin.access import DataDir, Json, with_store
from sandlot_cli.errors import CliError
from sandlot_shared.placement import Quota
from sandlot_shared.store import Store, host_lists, projections, quotas, tenants

app = App(name="admin", help="Manage tenants, keys, workers and deployments.")
tenant = App(name="tenant", help="Tenants, which see nothing of each other.")
key = App(name="key", help="API keys.")
hosts = App(name="hosts", help="Named lists of hosts, which a network policy names as @NAME.")
app.command(tenant)
app.command(hosts)
app.command(key)
app.command(fleet.list_workers, name="workers")
app.command(fleet.invite)
app.command(fleet.drain)
app.command(fleet.forget)
app.command(history.usage)
app.command(deployment.bootstrap)
app.command(deployment.migrate)
app.command(deployment.rotate_key)
app.command(kubernetes.app)
tenant.command(history.stream)


@tenant.command(name="create")
def create_tenant(name: str, /, *, data_dir: DataDir = None, json: Json = False) -> None:
    """Add a tenant, unless it exists, and print its id."""
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,62}", name):
        raise CliError("a tenant's name is 1 to 63 letters, digits, dots, dashes or underscores")
    tenant_id = with_store(data_dir, lambda store: tenants.ensure_tenant(store, name))
    if json:
        output.print_json({"id": tenant_id, "name": name})
    else:
        print(tenant_id)


@tenant.command(name="ls")
def list_tenants(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the tenants."""
    found = with_store(data_dir, tenants.list_tenants)
    rows = [(each.id, each.name, output.age(each.created_at)) for each in found]
    output.show(found, json, ("ID", "NAME", "CREATED"), rows)


@tenant.command(name="quota")
def set_quota(
    name: str,
    /,
    *,
    sandboxes: str | None = None,
    memory_mib: str | None = None,
    requests_per_s: str | None = None,
    data_dir: DataDir = None,
    json: Json = False,
) -> None:
    """Show or change a tenant's limits in this region. Each is a number, or off.

    Parameters
    ----------
    sandboxes
        How many may be running or paused at once.
    memory_mib
        Their memory together.
    requests_per_s
        At each api, with bursts of twice as many.
    """
    given = {"sandboxes": sandboxes, "memory_mib": memory_mib, "requests_per_s": requests_per_s}
    changes = {field: _limit(field, text) for field, text in given.items() if text is not None}

    async def change(store: Store) -> Quota:
        tenant_id = await tenants.find_tenant(store, name)
        quota = (await quotas.account(store, tenant_id)).quota
        await quotas.put(store, tenant_id, quota := msgspec.structs.replace(quota, **changes))
        return quota

    limits = msgspec.structs.asdict(with_store(data_dir, change))
    rows = [(field, "off" if value is None else str(value)) for field, value in limits.items()]
    output.show(limits, json, ("LIMIT", "VALUE"), rows)


def _limit(field: str, text: str) -> float | None:
    is_rate = field == "requests_per_s"
    if text == "off":
        return None
    if not re.fullmatch(r"(?=.*[1-9])[0-9]{1,9}(\.[0-9]+)?" if is_rate else r"[0-9]{1,12}", text):
        wanted = "a number above 0" if is_rate else "a whole number"
        raise CliError(f"--{field.replace('_', '-')} {text}: write {wanted}, or off")
    return float(text) if is_rate else int(text)


@key.command(name="create")
def create_key(tenant: str, /, *, data_dir: DataDir = None, json: Json = False) -> None:
    """Print a new key for the tenant of this name. It cannot be shown again."""

    async def issue(store: Store) -> tenants.IssuedKey:
        return await tenants.issue_key(store, await tenants.find_tenant(store, tenant))

    issued = with_store(data_dir, issue)
    if json:
        output.print_json(issued)
    else:
        print(issued.key)


@key.command(name="ls")
def list_keys(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the keys by their ids."""
    found = with_store(data_dir, tenants.list_keys)
    rows = [
        (each.id, each.tenant, output.age(each.created_at), "revoked" if each.revoked_at else "")
        for each in found
    ]
    output.show(found, json, ("ID", "TENANT", "CREATED", "STATE"), rows)


@key.command(name="revoke")
def revoke_key(key_id: str, /, *, data_dir: DataDir = None) -> None:
    """Refuse this key from the next request on."""
    with_store(data_dir, lambda store: tenants.revoke_key(store, key_id))


@hosts.command(name="set")
def set_hosts(name: str, /, *entry: str, data_dir: DataDir = None) -> None:
    """Make or replace a list. Running sandboxes follow within seconds."""
    if not entry:
        raise CliError("give the list's entries, as in `sandlot admin hosts set code github.com`")
    print(*with_store(data_dir, lambda store: host_lists.put(store, name.lstrip("@"), entry)))


@hosts.command(name="ls")
def list_hosts(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the lists."""
    found = with_store(data_dir, host_lists.load)
    output.show(found, json, ("NAME", "ENTRIES"), [(name, " ".join(found[name])) for name in found])


@hosts.command(name="rm")
def remove_hosts(name: str, /, *, data_dir: DataDir = None) -> None:
    """Delete a list. A policy that denies it then denies everything."""
    with_store(data_dir, lambda store: host_lists.remove(store, name.lstrip("@")))


@app.command
def rebuild_projections(*, data_dir: DataDir = None) -> None:
    """Rebuild sandboxes, operations and capacity from the events. Changes wait meanwhile."""
    print(f"Rebuilt {with_store(data_dir, projections.rebuild)} sandboxes from their events.")
