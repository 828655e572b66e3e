"""volume, with its create, ls, inspect, commit and rm."""

from typing import Annotated

from cyclopts import App, Parameter

from sandlot import Client, VolumeInfo
from sandlot_cli.commands import volume_files
from sandlot_cli.commands.batch import remove_named
from sandlot_cli.commands.options import Json, Limit, Quiet, Wait
from sandlot_cli.output import age, print_fields, print_json, print_listing, size
from sandlot_shared.protocol.wire import DEFAULT_VOLUME_MIB

Volume = Annotated[str, Parameter(help="A volume's name or id.")]

_COLUMNS = ("NAME", "SIZE", "STORED", "VERSION", "WRITER", "COMMITTED")

app = App(name="volume", help="Make, list, commit or delete disks that outlive sandboxes.")
app.command(volume_files.cp)
app.command(volume_files.app)


@app.command
def create(
    name: str,
    /,
    *,
    size_mib: Annotated[
        int | None, Parameter(help=f"By default {DEFAULT_VOLUME_MIB}, or the size of --from.")
    ] = None,
    source: Annotated[
        str | None,
        Parameter(name="--from", help="Begin with this volume's newest version.", metavar="VOLUME"),
    ] = None,
    json: Json = False,
) -> None:
    """Make a volume. Mount it with `sandlot run -v NAME:PATH`."""
    volume = Client.default().volumes.create(name, size_mib=size_mib, source=source)
    if json:
        print_json(volume)
    else:
        print(volume.name)


@app.command
def ls(*, quiet: Quiet = False, limit: Limit = None, json: Json = False) -> None:
    """List volumes, newest first."""
    found = Client.default().volumes.list(limit=limit)
    print_listing(found, _COLUMNS, _row, quiet=quiet, json=json)


@app.command
def inspect(volume: Volume, /, *, json: Json = False) -> None:
    """Show all that is known of a volume."""
    (print_json if json else print_fields)(Client.default().volumes.get(volume))


@app.command
def commit(volume: Volume, /, *, wait: Wait = True, json: Json = False) -> None:
    """Store what its writer has written, and print the version that new readers get."""
    operation = Client.default().volumes.commit(volume, wait=wait)
    if json:
        print_json(operation)
    else:
        print((operation.result or {})["version"] if wait else operation.id)


@app.command
def rm(*volume: Volume) -> int:
    """Delete volumes that have no writer. Their readers keep what they have."""
    return remove_named("volume", volume, Client.default().volumes.delete)


def _row(info: VolumeInfo) -> tuple[str, ...]:
    return (
        info.name,
        f"{info.size_mib} MiB",
        size(info.stored_bytes),
        str(info.version),
        info.writer_name or info.writer_id or "-",
        age(info.committed_at) if info.committed_at else "-",
    )
