"""Files inside a sandbox.

Each route reads `path` from the raw query, because it may be any bytes.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated

from litestar import Response, delete, get, post, put
from litestar.params import Parameter
from litestar.response import Stream

from sandlot_api import sandbox_client
from sandlot_api.http import cursors, paths, sse
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.openapi import BYTES, takes
from sandlot_api.http.scopes import USE
from sandlot_api.sandbox_client import archives
from sandlot_shared.protocol import calls, wire

Path = Annotated[str, Parameter(min_length=1, description="Absolute, relative, or from `~`.")]
User = Annotated[str | None, Parameter(min_length=1, max_length=255)]
Service = Annotated[
    str | None,
    Parameter(
        pattern=r"^[a-zA-Z0-9][a-zA-Z0-9_.-]*$(?!\n)",
        max_length=63,
        description="The Compose service whose container has the file.",
    ),
]
Mode = Annotated[str, Parameter(pattern=r"^0?[0-7]{1,4}$", description="In octal.")]
OptionalMode = Annotated[str | None, Parameter(pattern=r"^0?[0-7]{1,4}$", description="In octal.")]
Depth = Annotated[int, Parameter(ge=1, le=1000, description="1 gives the folder's own entries.")]
TAR = "application/x-tar"


@get("/sandboxes/{sandbox:str}/files", opt=USE, media_type=BYTES)
async def read_file(
    request: HttpRequest, sandbox: str, path: Path, user: User = None, service: Service = None
) -> Stream:
    read = calls.ReadFile(paths.from_query(request), user, _in(service))
    return Stream(
        sandbox_client.file_chunks(await sandbox_client.call(caller_of(request), sandbox, read)),
        media_type=BYTES,
    )


@put("/sandboxes/{sandbox:str}/files", opt=USE, operation_class=takes(bytes))
async def write_file(
    request: HttpRequest,
    sandbox: str,
    path: Path,
    user: User = None,
    service: Service = None,
    mode: OptionalMode = None,
) -> wire.FileWritten:
    """Creates missing folders. An existing file is replaced only after the whole body arrives."""
    write = calls.WriteFile(
        paths.from_query(request), user, _in(service), mode=int(mode, 8) if mode else None
    )
    return await _upload(request, sandbox, write, request.stream())


@delete("/sandboxes/{sandbox:str}/files", opt=USE)
async def remove_file(
    request: HttpRequest,
    sandbox: str,
    path: Path,
    user: User = None,
    service: Service = None,
    recursive: bool = False,
) -> None:
    """Removes a file, or with `recursive` a folder."""
    caller, target = caller_of(request), paths.from_query(request)
    if recursive:
        await sandbox_client.collect(
            caller, sandbox, calls.RemoveTree(target, user, _in(service)), calls.Entry
        )
    else:
        await sandbox_client.send(caller, sandbox, calls.RemoveFile(target, user, _in(service)))


@get("/sandboxes/{sandbox:str}/files/stat", opt=USE)
async def stat_file(
    request: HttpRequest, sandbox: str, path: Path, user: User = None, service: Service = None
) -> wire.FileInfo:
    """Describes a file. For a symlink, it describes the link itself."""
    return await _one(
        request, sandbox, calls.StatFile(paths.from_query(request), user, _in(service))
    )


@get("/sandboxes/{sandbox:str}/files/list", opt=USE)
async def list_folder(
    request: HttpRequest,
    sandbox: str,
    path: Path,
    user: User = None,
    service: Service = None,
    depth: Depth = 1,
    cursor: str | None = None,
    limit: Annotated[int, Parameter(ge=1, le=10_000)] = 1000,
) -> wire.Page[wire.FileInfo]:
    """Lists a folder's entries, depth first and by name."""
    caller = caller_of(request)
    skipped = cursors.number(caller.store.region, cursor) or 0
    listing = calls.ListFolder(
        paths.from_query(request), user, _in(service), depth=depth, skipped=skipped, most=limit + 1
    )
    found = await sandbox_client.collect(caller, sandbox, listing, calls.Entry)
    shown = cursors.fit_page([paths.describe(entry) for entry in found[:limit]])
    is_last = len(shown) == len(found)
    more = None if is_last else cursors.encode(caller.store.region, skipped + len(shown))
    return wire.Page(shown, more)


@post("/sandboxes/{sandbox:str}/files/mkdir", opt=USE, status_code=200)
async def make_folder(
    request: HttpRequest,
    sandbox: str,
    path: Path,
    user: User = None,
    service: Service = None,
    mode: OptionalMode = None,
) -> wire.FileInfo:
    """Creates a folder and its parents. It is not an error if the folder exists."""
    make = calls.MakeFolder(
        paths.from_query(request), user, _in(service), mode=int(mode, 8) if mode else None
    )
    return await _one(request, sandbox, make)


@post("/sandboxes/{sandbox:str}/files/move", opt=USE, status_code=200)
async def move_file(
    request: HttpRequest,
    sandbox: str,
    path: Path,
    to: Path,
    user: User = None,
    service: Service = None,
) -> wire.FileInfo:
    """Renames within one file system, and replaces any file that has the new name."""
    move = calls.Move(
        paths.from_query(request), user, _in(service), to=paths.from_query(request, "to")
    )
    return await _one(request, sandbox, move)


@post("/sandboxes/{sandbox:str}/files/chmod", opt=USE, status_code=200)
async def change_mode(
    request: HttpRequest,
    sandbox: str,
    path: Path,
    mode: Mode,
    user: User = None,
    service: Service = None,
) -> wire.FileInfo:
    change = calls.ChangeMode(paths.from_query(request), user, _in(service), mode=int(mode, 8))
    return await _one(request, sandbox, change)


@get("/sandboxes/{sandbox:str}/files/events", opt=USE, media_type=sse.MEDIA_TYPE)
async def watch_folder(
    request: HttpRequest,
    sandbox: str,
    path: Path,
    user: User = None,
    service: Service = None,
    recursive: bool = False,
) -> Response[str]:
    """The events `started`, then `change`, and `ended` once the folder or the VM is gone."""
    watch = calls.WatchFolder(paths.from_query(request), user, _in(service), recursive=recursive)
    return sse.respond(_changes(await sandbox_client.call(caller_of(request), sandbox, watch)))


@get("/sandboxes/{sandbox:str}/archive", opt=USE, media_type=TAR)
async def read_archive(
    request: HttpRequest, sandbox: str, path: Path, user: User = None, service: Service = None
) -> Stream:
    """Returns the folder's content as a tar archive, with modes, times and symlinks."""
    read = calls.ReadTree(paths.from_query(request), user, _in(service))
    answers = await sandbox_client.call(caller_of(request), sandbox, read)
    return Stream(archives.pack(answers), media_type=TAR)


@put("/sandboxes/{sandbox:str}/archive", opt=USE, operation_class=takes(bytes))
async def write_archive(
    request: HttpRequest, sandbox: str, path: Path, user: User = None, service: Service = None
) -> wire.FileWritten:
    """Unpacks a tar stream into the folder.

    Each file is replaced atomically, one after the other.
    """
    write = calls.WriteTree(paths.from_query(request), user, _in(service))
    found = await caller_of(request).sandbox(sandbox)
    pieces = archives.unpack(request.stream(), max_bytes=found.spec.size.disk_mib * 1024**2)
    return await _upload(request, found.id, write, pieces)


def _in(service: str | None) -> calls.FileOptions:
    return calls.FileOptions(service=service)


async def _upload(
    request: HttpRequest, sandbox: str, call: calls.Call, body: AsyncIterator[archives.Piece]
) -> wire.FileWritten:
    end = await sandbox_client.upload(caller_of(request), sandbox, call, body)
    return wire.FileWritten(end.path, end.size_bytes)


async def _one(request: HttpRequest, sandbox: str, call: calls.Call) -> wire.FileInfo:
    return paths.describe(
        await sandbox_client.collect_one(caller_of(request), sandbox, call, calls.Entry)
    )


async def _changes(answers: sandbox_client.Answers) -> AsyncGenerator[bytes, None]:
    async with aclosing(answers):
        yield sse.frame("started", {})
        try:
            while isinstance(answer := await anext(answers), calls.Change):
                yield sse.frame("change", wire.FileChange(answer.kind, *paths.shown(answer.name)))
        except sandbox_client.VmStopped:
            pass
        yield sse.frame("ended", {})


ROUTES = [
    *(read_file, write_file, remove_file, stat_file, list_folder, make_folder, move_file),
    *(change_mode, watch_folder, read_archive, write_archive),
]
