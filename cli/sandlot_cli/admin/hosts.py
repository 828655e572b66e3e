"""`sandlot admin hosts`."""

from cyclopts import App

from sandlot_cli import output
from sandlot_cli.admin.access import DataDir, Json
from sandlot_cli.admin.client import segment, with_api
from sandlot_cli.errors import CliError
from sandlot_shared.protocol import wire

app = App(name="hosts", help="Named lists of hosts, which a network policy names as @NAME.")


@app.command(name="set")
def set_hosts(name: str, /, *entry: str, data_dir: DataDir = None) -> None:
    """Make or replace a list. Running sandboxes follow within seconds."""
    if not entry:
        raise CliError("give the list's entries, as in `sandlot admin hosts set code github.com`")
    body = wire.PutHostList(list(entry))
    print(
        *with_api(data_dir, lambda api: api.call("PUT", _path(name), wire.HostList, body)).entries
    )


@app.command(name="ls")
def list_hosts(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the lists."""
    page = with_api(data_dir, lambda api: api.call("GET", "/host-lists", wire.Page[wire.HostList]))
    found = {each.name: each.entries for each in page.items}
    output.show(found, json, ("NAME", "ENTRIES"), [(name, " ".join(found[name])) for name in found])


@app.command(name="rm")
def remove_hosts(name: str, /, *, data_dir: DataDir = None) -> None:
    """Delete a list. A policy that denies it then denies everything."""
    with_api(data_dir, lambda api: api.send("DELETE", _path(name)))


def _path(name: str) -> str:
    return f"/host-lists/{segment(name.lstrip('@'))}"
