"""files, with its ls, stat, mkdir, mv, rm, chmod and watch."""

import re
from typing import Annotated

from cyclopts import App, Parameter

from sandlot import FileInfo, Files, Sandbox
from sandlot_cli.commands.copy import split_location
from sandlot_cli.commands.options import Json, Service, User, flag
from sandlot_cli.errors import CliError
from sandlot_cli.output import age, plain, print_json, print_table, size

Location = Annotated[
    str, Parameter(help="SANDBOX:PATH. A relative path starts at the user's home.")
]
Recursive = Annotated[bool, flag("All that is below it too.", short="-r")]

app = App(name="files", help="Look at and rearrange a sandbox's files.")


@app.command
def ls(
    place: Location,
    /,
    *,
    depth: Annotated[int, Parameter(help="How many levels.")] = 1,
    user: User = None,
    service: Service = None,
    json: Json = False,
) -> None:
    """List a folder."""
    files, path = _open(place)
    show(files.list(path, depth=depth, user=user, service=service), json)


@app.command
def stat(
    place: Location, /, *, user: User = None, service: Service = None, json: Json = False
) -> None:
    """Show one file, folder or symlink."""
    files, path = _open(place)
    found = files.stat(path, user=user, service=service)
    print_json(found) if json else show([found], json)


@app.command
def mkdir(place: Location, /, *, user: User = None, service: Service = None) -> None:
    """Make a folder, with its parents."""
    files, path = _open(place)
    files.mkdir(path, user=user, service=service)


@app.command
def mv(
    place: Location,
    to: Annotated[str, Parameter(help="The new path.")],
    /,
    *,
    user: User = None,
    service: Service = None,
) -> None:
    """Rename a file or a folder."""
    files, path = _open(place)
    files.move(path, to.removeprefix(f"{split_location(place)[0]}:"), user=user, service=service)


@app.command
def rm(
    place: Location, /, *, recursive: Recursive = False, user: User = None, service: Service = None
) -> None:
    """Remove a file, or with -r a folder."""
    files, path = _open(place)
    files.remove(path, recursive=recursive, user=user, service=service)


@app.command
def chmod(
    mode: Annotated[str, Parameter(help="In octal.")],
    place: Location,
    /,
    *,
    user: User = None,
    service: Service = None,
) -> None:
    """Set the permission bits."""
    if not re.fullmatch(r"[0-7]{1,4}", mode):
        raise CliError(f"the mode is octal, such as 755, not {mode!r}")
    files, path = _open(place)
    files.chmod(path, int(mode, 8), user=user, service=service)


@app.command
def watch(
    place: Location,
    /,
    *,
    recursive: Recursive = False,
    user: User = None,
    service: Service = None,
    json: Json = False,
) -> None:
    """Print the changes in a folder as they come."""
    files, path = _open(place)
    for change in files.watch(path, recursive=recursive, user=user, service=service):
        if json:
            print_json(change, one_line=True)
        else:
            print(plain(f"{change.kind} {change.path}"), flush=True)


def _open(place: str) -> tuple[Files, str]:
    reference, path = split_location(place)
    if reference is None:
        raise CliError(f"write SANDBOX:PATH, as in {place}:/tmp")
    return Sandbox.get(reference).files, path or "."


def show(found: list[FileInfo], json: bool) -> None:
    if json:
        print_json(found)
    else:
        print_table([("TYPE", "MODE", "OWNER", "SIZE", "MODIFIED", "PATH"), *map(_row, found)])


def _row(info: FileInfo) -> tuple[str, ...]:
    path = f"{info.path} -> {info.target}" if info.target else info.path
    owner = f"{info.uid}:{info.gid}"
    return info.type, f"{info.mode:o}", owner, size(info.size_bytes), age(info.modified_at), path
