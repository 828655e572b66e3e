"""The commands that concern tenants' API keys, and operators' own keys."""

from typing import Annotated

from cyclopts import App, Parameter

from sandlot_cli import output
from sandlot_cli.admin.access import DataDir, Json
from sandlot_cli.admin.client import segment, with_api
from sandlot_cli.admin.tenancy import tenant_path
from sandlot_cli.commands.options import flag
from sandlot_shared.protocol import wire
from sandlot_shared.store.config.tenants import TenantsKey

key = App(name="key", help="Tenants' API keys.")
operator_key = App(name="operator-key", help="Operators' keys, which open these commands.")

Label = Annotated[str, Parameter(help="What the key is for, or whose it is.")]


@key.command(name="create")
def create_key(
    tenant: str,
    /,
    *,
    label: Label = "",
    scope: wire.KeyScope = "manage",
    expires_in: Annotated[float | None, Parameter(help="In seconds.")] = None,
    data_dir: DataDir = None,
    json: Json = False,
) -> None:
    """Print a new key for the tenant of this name. It cannot be shown again."""
    body = wire.CreateKey(label=label, scopes=(scope,), expires_in_s=expires_in)
    path = f"{tenant_path(tenant)}/keys"
    _print_new(with_api(data_dir, lambda api: api.call("POST", path, wire.NewKey, body)), json)


@key.command(name="ls")
def list_keys(*, tenant: str | None = None, data_dir: DataDir = None, json: Json = False) -> None:
    """List the keys by their ids."""
    found = with_api(data_dir, lambda api: api.all("/keys", TenantsKey, tenant=tenant))
    rows = [
        (each.id, each.tenant, output.age(each.created_at), each.state * (each.state != "active"))
        for each in found
    ]
    output.show(found, json, ("ID", "TENANT", "CREATED", "STATE"), rows)


@key.command(name="revoke")
def revoke_key(
    key_id: str,
    /,
    *,
    cascade: Annotated[bool, flag("Also the keys that it made, and theirs.")] = False,
    data_dir: DataDir = None,
) -> None:
    """Refuse this key from the next request on."""
    with_api(data_dir, lambda api: api.send("DELETE", f"/keys/{segment(key_id)}", cascade=cascade))


@operator_key.command(name="create")
def create_operator_key(*, label: Label = "", data_dir: DataDir = None, json: Json = False) -> None:
    """Print a new key for SANDLOT_OPERATOR_KEY. It cannot be shown again."""
    body, kind = wire.CreateOperatorKey(label), wire.NewOperatorKey
    _print_new(with_api(data_dir, lambda api: api.call("POST", "/operator-keys", kind, body)), json)


@operator_key.command(name="ls")
def list_operator_keys(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the operators' keys by their ids."""
    found = with_api(data_dir, lambda api: api.all("/operator-keys", wire.OperatorKeyInfo))
    rows = [
        (
            each.id,
            each.label,
            output.age(each.created_at),
            output.age(each.last_used_at) if each.last_used_at else "never",
            "revoked" if each.revoked_at else "",
        )
        for each in found
    ]
    output.show(found, json, ("ID", "LABEL", "CREATED", "USED", "STATE"), rows)


@operator_key.command(name="revoke")
def revoke_operator_key(key_id: str, /, *, data_dir: DataDir = None) -> None:
    """Refuse this key from the next request on. A key cannot revoke itself."""
    with_api(data_dir, lambda api: api.send("DELETE", f"/operator-keys/{segment(key_id)}"))


def _print_new(issued: wire.NewKey | wire.NewOperatorKey, json: bool) -> None:
    if json:
        output.print_json(issued)
    else:
        print(issued.key)
