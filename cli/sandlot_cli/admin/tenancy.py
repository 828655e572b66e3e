"""The commands that concern tenants, their quotas and their API keys."""

import re

import msgspec
from cyclopts import App

from sandlot_cli import output
from sandlot_cli.admin.access import DataDir, Json, with_store
from sandlot_cli.errors import CliError
from sandlot_shared.placement import Quota
from sandlot_shared.store import Store, quotas, tenants

tenant = App(name="tenant", help="Tenants, which see nothing of each other.")
key = App(name="key", help="API keys.")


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
