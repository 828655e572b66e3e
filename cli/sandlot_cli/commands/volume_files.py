"""volume cp, and volume files with its ls, mkdir, mv and rm."""

from typing import Annotated

from cyclopts import App, Parameter

from sandlot import Client, Files
from sandlot_cli.commands.copy import copy_between, split_location
from sandlot_cli.commands.files import Recursive, show
from sandlot_cli.commands.options import Json, User
from sandlot_cli.errors import CliError

Location = Annotated[str, Parameter(help="VOLUME:PATH, from the volume's root.")]
Side = Annotated[
    str,
    Parameter(
        help="A local path, VOLUME:PATH, or - for standard input or output.",
        allow_leading_hyphen=True,
    ),
]

app = App(name="files", help="Look at and rearrange a volume's files.")


def cp(source: Side, destination: Side, /, *, user: User = None) -> None:
    """Copy a file or a folder into or out of a volume, with no sandbox."""
    copy_between(source, destination, "VOLUME", Client.default().volumes.files, user)


@app.command
def ls(
    place: Location,
    /,
    *,
    depth: Annotated[int, Parameter(help="How many levels.")] = 1,
    user: User = None,
    json: Json = False,
) -> None:
    """List a folder."""
    files, path = _open(place)
    show(files.list(path, depth=depth, user=user), json)


@app.command
def mkdir(place: Location, /, *, user: User = None) -> None:
    """Make a folder, with its parents."""
    files, path = _open(place)
    files.mkdir(path, user=user)


@app.command
def mv(
    place: Location, to: Annotated[str, Parameter(help="The new path.")], /, *, user: User = None
) -> None:
    """Rename a file or a folder."""
    files, path = _open(place)
    files.move(path, to.removeprefix(f"{split_location(place)[0]}:"), user=user)


@app.command
def rm(place: Location, /, *, recursive: Recursive = False, user: User = None) -> None:
    """Remove a file, or with -r a folder."""
    files, path = _open(place)
    files.remove(path, recursive=recursive, user=user)


def _open(place: str) -> tuple[Files, str]:
    reference, path = split_location(place)
    if reference is None:
        raise CliError(f"write VOLUME:PATH, as in {place}:/")
    return Client.default().volumes.files(reference), path or "/"
