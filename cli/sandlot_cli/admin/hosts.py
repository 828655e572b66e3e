"""`sandlot admin hosts`."""

from cyclopts import App

from sandlot_cli import output
from sandlot_cli.admin.access import DataDir, Json, with_store
from sandlot_cli.errors import CliError
from sandlot_shared.store import host_lists

app = App(name="hosts", help="Named lists of hosts, which a network policy names as @NAME.")


@app.command(name="set")
def set_hosts(name: str, /, *entry: str, data_dir: DataDir = None) -> None:
    """Make or replace a list. Running sandboxes follow within seconds."""
    if not entry:
        raise CliError("give the list's entries, as in `sandlot admin hosts set code github.com`")
    print(*with_store(data_dir, lambda store: host_lists.put(store, name.lstrip("@"), entry)))


@app.command(name="ls")
def list_hosts(*, data_dir: DataDir = None, json: Json = False) -> None:
    """List the lists."""
    found = with_store(data_dir, host_lists.load)
    output.show(found, json, ("NAME", "ENTRIES"), [(name, " ".join(found[name])) for name in found])


@app.command(name="rm")
def remove_hosts(name: str, /, *, data_dir: DataDir = None) -> None:
    """Delete a list. A policy that denies it then denies everything."""
    with_store(data_dir, lambda store: host_lists.remove(store, name.lstrip("@")))
