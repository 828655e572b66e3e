"""cp, and the copies that `run` makes before and after its command."""

import os
import posixpath
import sys
from typing import Annotated

from cyclopts import Parameter

from sandlot import NotFoundError, Sandbox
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
    from_sandbox, source_path = split_location(source)
    to_sandbox, destination_path = split_location(destination)
    if from_sandbox and not to_sandbox:
        box = Sandbox.get(from_sandbox)
        if destination == _STANDARD_STREAM:
            box.files.download(source_path or ".", sys.stdout.buffer, user=user, service=service)
        else:
            copy_out(box, source_path, destination, user, service)
    elif to_sandbox and not from_sandbox:
        if source == _STANDARD_STREAM:
            Sandbox.get(to_sandbox).files.write(
                destination_path, sys.stdin.buffer, user=user, service=service
            )
        else:
            os.stat(source)
            copy_in(Sandbox.get(to_sandbox), source, destination_path, user, service)
    else:
        raise CliError("exactly one side must be SANDBOX:PATH, as in `sandlot cp a.txt box:/tmp`")


def check_destination(local: str) -> None:
    folder = os.path.dirname(local)
    if folder and not os.path.isdir(folder):
        raise CliError(f"{folder}: no such folder")


def copy_in(box: Sandbox, local: str, remote: str, user: str | None, service: str | None) -> None:
    if posixpath.basename(remote) in ("", ".", "..") or _is_folder(box, remote, user, service):
        # Start from "." so that a local file named `~` is not expanded to the home folder.
        remote = posixpath.join(remote or ".", _base_name(local))
    upload = box.files.upload_folder if os.path.isdir(local) else box.files.upload
    with progress_bar() as on_progress:
        upload(local, remote or ".", user=user, service=service, on_progress=on_progress)


def copy_out(box: Sandbox, remote: str, local: str, user: str | None, service: str | None) -> None:
    check_destination(local)
    if not local or os.path.isdir(local):
        is_home = remote.startswith("~") and "/" not in remote.rstrip("/")
        name = _base_name(
            box.files.stat(remote, user=user, service=service).path if is_home else remote
        )
        local = os.path.join(local, name)
        # An earlier download from a hostile sandbox may have planted this symlink.
        if os.path.islink(local):
            raise CliError(f"{local} is a symlink, and a download does not follow one")
    remote = remote or "."
    download = (
        box.files.download_folder if _is_folder(box, remote, user, service) else box.files.download
    )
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


def _is_folder(box: Sandbox, remote: str, user: str | None, service: str | None) -> bool:
    try:
        # The trailing slash makes the guest follow a symlink.
        return box.files.stat(f"{remote}/", user=user, service=service).type == "folder"
    except NotFoundError:
        return False
