"""cp, and the copies that `run` makes before and after its command."""

import os
import posixpath
import sys
from collections.abc import Callable
from typing import Annotated

from cyclopts import Parameter

from sandlot import Files, NotFoundError, Sandbox
from sandlot_cli.commands.options import Service, User
from sandlot_cli.errors import CliError
from sandlot_cli.progress_bar import progress_bar

_STANDARD_STREAM = "-"

Location = Annotated[
    str,
    Parameter(
        help="A local path, SANDBOX:PATH, or - for standard input or output.",
        allow_leading_hyphen=True,
    ),
]


def cp(
    source: Location, destination: Location, /, *, user: User = None, service: Service = None
) -> None:
    copy_between(
        source, destination, "SANDBOX", lambda name: Sandbox.get(name).files, user, service
    )


def copy_between(
    source: str,
    destination: str,
    kind: str,
    files_of: Callable[[str], Files],
    user: str | None,
    service: str | None = None,
) -> None:
    """One side is local, and the other is in a sandbox or a volume, as `kind` says."""
    from_name, source_path = split_location(source)
    to_name, destination_path = split_location(destination)
    if from_name and not to_name:
        files = files_of(from_name)
        if destination == _STANDARD_STREAM:
            files.download(source_path or ".", sys.stdout.buffer, user=user, service=service)
        else:
            copy_out(files, source_path, destination, user, service)
    elif to_name and not from_name:
        if source == _STANDARD_STREAM:
            files_of(to_name).write(destination_path, sys.stdin.buffer, user=user, service=service)
        else:
            os.stat(source)
            copy_in(files_of(to_name), source, destination_path, user, service)
    else:
        raise CliError(f"exactly one side must be {kind}:PATH, as in `cp a.txt NAME:/tmp`")


def check_destination(local: str) -> None:
    folder = os.path.dirname(local)
    if folder and not os.path.isdir(folder):
        raise CliError(f"{folder}: no such folder")


def copy_in(files: Files, local: str, remote: str, user: str | None, service: str | None) -> None:
    if posixpath.basename(remote) in ("", ".", "..") or _is_folder(files, remote, user, service):
        # Start from "." so that a local file named `~` is not expanded to the home folder.
        remote = posixpath.join(remote or ".", _base_name(local))
    upload = files.upload_folder if os.path.isdir(local) else files.upload
    with progress_bar() as on_progress:
        upload(local, remote or ".", user=user, service=service, on_progress=on_progress)


def copy_out(files: Files, remote: str, local: str, user: str | None, service: str | None) -> None:
    check_destination(local)
    if not local or os.path.isdir(local):
        is_home = remote.startswith("~") and "/" not in remote.rstrip("/")
        name = _base_name(
            files.stat(remote, user=user, service=service).path if is_home else remote
        )
        local = os.path.join(local, name)
        # An earlier download from a hostile sandbox may have planted this symlink.
        if os.path.islink(local):
            raise CliError(f"{local} is a symlink, and a download does not follow one")
    remote = remote or "."
    download = files.download_folder if _is_folder(files, remote, user, service) else files.download
    with progress_bar() as on_progress:
        download(remote, local or ".", user=user, service=service, on_progress=on_progress)


def split_location(place: str) -> tuple[str | None, str]:
    """As in docker, `./a:b` is a local file: no sandbox has a slash in its name."""
    reference, colon, path = place.partition(":")
    if colon and reference and "/" not in reference and not reference.startswith("."):
        return reference, path
    return None, place


def _base_name(source: str) -> str:
    """As in docker, `folder/.` stands for what is in the folder."""
    name = posixpath.basename(source.rstrip("/"))
    return "" if name in (".", "..") else name


def _is_folder(files: Files, remote: str, user: str | None, service: str | None) -> bool:
    try:
        # The trailing slash makes the guest follow a symlink.
        return files.stat(f"{remote}/", user=user, service=service).type == "folder"
    except NotFoundError:
        return False
