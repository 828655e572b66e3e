"""The commands that concern tenants, their quotas, their defaults and their ceilings."""

import re
from collections.abc import Sequence
from typing import Annotated

import msgspec
from cyclopts import App, Parameter
from msgspec.structs import replace

from sandlot_cli import output
from sandlot_cli.admin.access import DataDir, Json
from sandlot_cli.admin.client import AdminClient, segment, with_api
from sandlot_cli.commands.options import flag, repeated
from sandlot_cli.errors import CliError
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import REGION_PATTERN

tenant = App(name="tenant", help="Tenants, which see nothing of each other.")


def tenant_path(name: str) -> str:
    return f"/tenants/{segment(name)}"


@tenant.command(name="create")
def create_tenant(name: str, /, *, data_dir: DataDir = None, json: Json = False) -> None:
    """Add a tenant, unless it exists, and print its id."""
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,62}", name):
        raise CliError("a tenant's name is 1 to 63 letters, digits, dots, dashes or underscores")
    tenant_id = with_api(
        data_dir, lambda api: api.call("PUT", tenant_path(name), wire.TenantInfo)
    ).id
    if json:
        output.print_json({"id": tenant_id, "name": name})
    else:
        print(tenant_id)


@tenant.command(name="ls")
def list_tenants(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the tenants."""
    found = with_api(data_dir, lambda api: api.all("/tenants", wire.TenantInfo))
    found.sort(key=lambda each: each.name)
    rows = [(each.id, each.name, output.age(each.created_at)) for each in found]
    output.show(found, json, ("ID", "NAME", "CREATED"), rows)


@tenant.command(name="quota")
def set_quota(
    name: str,
    /,
    *,
    sandboxes: str | None = None,
    memory_mib: str | None = None,
    disk_mib: str | None = None,
    volume_mib: str | None = None,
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
    disk_mib
        The sizes of their disks together, with those that failed sandboxes have left.
    volume_mib
        The sizes of its volumes together, mounted or not.
    requests_per_s
        At each api, with bursts of twice as many.
    """
    given = {
        "sandboxes": sandboxes,
        "memory_mib": memory_mib,
        "disk_mib": disk_mib,
        "volume_mib": volume_mib,
        "requests_per_s": requests_per_s,
    }
    changes = {field: _limit(field, text) for field, text in given.items() if text is not None}
    path = f"{tenant_path(name)}/quota"
    quota = with_api(data_dir, lambda api: api.call("PATCH", path, wire.QuotaInfo, changes))
    limits = msgspec.structs.asdict(quota)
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


@tenant.command(name="defaults")
def set_defaults(
    name: str,
    /,
    *,
    record: Annotated[
        bool | None, Parameter(help="Record its sandboxes' commands.", show_default=False)
    ] = None,
    data_dir: DataDir = None,
    json: Json = False,
) -> None:
    """Show or change what a tenant's creates get for the options that they leave out."""
    method, body = ("GET", None) if record is None else ("PUT", wire.Defaults(record))
    path = f"{tenant_path(name)}/defaults"
    defaults = with_api(data_dir, lambda api: api.call(method, path, wire.Defaults, body))
    rows = [("record", "on" if defaults.record else "off")]
    output.show(defaults, json, ("DEFAULT", "VALUE"), rows)


@tenant.command(name="regions")
def set_regions(
    name: str, regions: str | None = None, /, *, data_dir: DataDir = None, json: Json = False
) -> None:
    """Show or change the regions that a tenant may use. None of its data goes to any other.

    Parameters
    ----------
    regions
        As in eu,us, or all.
    """
    method, body = "GET", None
    if regions is not None:
        if not re.fullmatch(f"{REGION_PATTERN}(,{REGION_PATTERN})*", regions):
            raise CliError(f"{regions!r}: write all, or regions as in eu,us")
        method, body = "PUT", {"regions": None if regions == "all" else regions.split(",")}
    path = f"{tenant_path(name)}/regions"
    found = with_api(data_dir, lambda api: api.call(method, path, wire.Confinement, body))
    if silent := ", ".join(found.unreachable_regions):
        output.warn(f"not confirmed by {silent}; a region follows as soon as it answers")
    output.show(found, json, ("TENANT", "REGIONS"), [(name, ",".join(found.regions or ["all"]))])


@tenant.command(name="ceiling")
def set_ceiling(
    name: str,
    /,
    *,
    network: Annotated[wire.NetworkMode | None, Parameter(help="The widest mode.")] = None,
    allow: Annotated[
        tuple[str, ...], repeated("An entry or @LIST that allowlists must stay within.", "ENTRY")
    ] = (),
    public_ports: Annotated[
        str | None, Parameter(help="Those that may be public: any, none, or as in 3000,8000.")
    ] = None,
    off: Annotated[bool, flag("Lift the ceiling.")] = False,
    data_dir: DataDir = None,
    json: Json = False,
) -> None:
    """Show or change the most network access and public ports that a tenant may have.

    Sandboxes that are beyond it are narrowed to it, and raising it again does not widen them.
    """
    changes: dict[str, object] = {}
    if network or allow:
        changes |= {"mode": network or "allowlist", "allow": allow or None}
    if public_ports is not None:
        changes["public_ports"] = _ports(public_ports)
    if off and changes:
        raise CliError("--off goes with no other change")
    path = f"{tenant_path(name)}/ceiling"

    async def change(api: AdminClient) -> wire.Ceiling:
        old = wire.Ceiling() if off else await api.call("GET", path, wire.Ceiling)
        if not (off or changes):
            return old
        return await api.call("PUT", path, wire.Ceiling, replace(old, **changes))

    ceiling = with_api(data_dir, change)
    rows = [
        ("network", ceiling.mode),
        ("allow", _listed(() if ceiling.mode == "none" else ceiling.allow)),
        ("public_ports", _listed(ceiling.public_ports)),
    ]
    output.show(ceiling, json, ("CEILING", "VALUE"), rows)


def _ports(text: str) -> list[int] | None:
    if text in ("any", "none"):
        return None if text == "any" else []
    if not re.fullmatch(r"[1-9][0-9]{0,4}(,[1-9][0-9]{0,4})*", text):
        raise CliError(f"--public-ports {text}: write any, none, or ports as in 3000,8000")
    return [int(each) for each in text.split(",")]


def _listed(values: Sequence[object] | None) -> str:
    return "any" if values is None else " ".join(map(str, values)) or "none"
