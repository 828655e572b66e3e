"""Files inside a sandbox or a volume. Both have the same routes.

Each route reads `path` from the raw query, because it may be any bytes.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import Annotated

from litestar import Response, Router, delete, get, post, put
from litestar.params import Parameter
from litestar.response import Stream
from litestar.types import ControllerRouterHandler

from sandlot_api import sandbox_client
from sandlot_api.http import cursors, paths, sse
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import invalid
from sandlot_api.http.openapi import BYTES, ID_SUFFIX, takes
from sandlot_api.http.scopes import USE
from sandlot_api.sandbox_client import archives, volumes
from sandlot_api.sandbox_client.file_system import FileSystem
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


@get("/files", opt=USE, media_type=BYTES)
async def read_file(
    request: HttpRequest, path: Path, user: User = None, service: Service = None
) -> Stream:
    answers = await _download(request, service, calls.ReadFile(paths.from_query(request), user))
    return Stream(sandbox_client.file_chunks(answers), media_type=BYTES)


@put("/files", opt=USE, operation_class=takes(bytes))
async def write_file(
    request: HttpRequest,
    path: Path,
    user: User = None,
    service: Service = None,
    mode: OptionalMode = None,
) -> wire.FileWritten:
    """Creates missing folders. An existing file is replaced only after the whole body arrives."""
    write = calls.WriteFile(paths.from_query(request), user, mode=int(mode, 8) if mode else None)
    async with _open(request, service, write) as files:
        return await _upload(files, write, request.stream())


@delete("/files", opt=USE)
async def remove_file(
    request: HttpRequest,
    path: Path,
    user: User = None,
    service: Service = None,
    recursive: bool = False,
) -> None:
    """Removes a file, or with `recursive` a folder."""
    target = paths.from_query(request)
    if recursive:
        await _entries(request, service, calls.RemoveTree(target, user))
    else:
        async with _open(request, service, remove := calls.RemoveFile(target, user)) as files:
            await files.send(remove)


@get("/files/stat", opt=USE)
async def stat_file(
    request: HttpRequest, path: Path, user: User = None, service: Service = None
) -> wire.FileInfo:
    """Describes a file. For a symlink, it describes the link itself."""
    return await _one(request, service, calls.StatFile(paths.from_query(request), user))


@get("/files/list", opt=USE)
async def list_folder(
    request: HttpRequest,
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
        paths.from_query(request), user, depth=depth, skipped=skipped, most=limit + 1
    )
    found = await _entries(request, service, listing)
    shown = cursors.fit_page([paths.describe(entry) for entry in found[:limit]])
    is_last = len(shown) == len(found)
    more = None if is_last else cursors.encode(caller.store.region, skipped + len(shown))
    return wire.Page(shown, more)


@post("/files/mkdir", opt=USE, status_code=200)
async def make_folder(
    request: HttpRequest,
    path: Path,
    user: User = None,
    service: Service = None,
    mode: OptionalMode = None,
) -> wire.FileInfo:
    """Creates a folder and its parents. It is not an error if the folder exists."""
    make = calls.MakeFolder(paths.from_query(request), user, mode=int(mode, 8) if mode else None)
    return await _one(request, service, make)


@post("/files/move", opt=USE, status_code=200)
async def move_file(
    request: HttpRequest,
    path: Path,
    to: Path,
    user: User = None,
    service: Service = None,
) -> wire.FileInfo:
    """Renames within one file system, and replaces any file that has the new name."""
    move = calls.Move(paths.from_query(request), user, to=paths.from_query(request, "to"))
    return await _one(request, service, move)


@post("/files/chmod", opt=USE, status_code=200)
async def change_mode(
    request: HttpRequest,
    path: Path,
    mode: Mode,
    user: User = None,
    service: Service = None,
) -> wire.FileInfo:
    change = calls.ChangeMode(paths.from_query(request), user, mode=int(mode, 8))
    return await _one(request, service, change)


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
    watch = calls.WatchFolder(
        paths.from_query(request), user, calls.FileOptions(service=service), recursive=recursive
    )
    return sse.respond(_changes(await sandbox_client.call(caller_of(request), sandbox, watch)))


@get("/archive", opt=USE, media_type=TAR)
async def read_archive(
    request: HttpRequest, path: Path, user: User = None, service: Service = None
) -> Stream:
    """Returns the folder's content as a tar archive, with modes, times and symlinks."""
    answers = await _download(request, service, calls.ReadTree(paths.from_query(request), user))
    return Stream(archives.pack(answers), media_type=TAR)


@put("/archive", opt=USE, operation_class=takes(bytes))
async def write_archive(
    request: HttpRequest, path: Path, user: User = None, service: Service = None
) -> wire.FileWritten:
    """Unpacks a tar stream into the folder.

    Each file is replaced atomically, one after the other.
    """
    write = calls.WriteTree(paths.from_query(request), user)
    async with _open(request, service, write) as files:
        pieces = archives.unpack(request.stream(), max_bytes=await files.size_mib() * 1024**2)
        return await _upload(files, write, pieces)


def _open(
    request: HttpRequest, service: str | None, call: calls.FileCall
) -> AbstractAsyncContextManager[FileSystem]:
    caller, names = caller_of(request), request.path_params
    if "sandbox" in names:
        return nullcontext(FileSystem(caller, names["sandbox"], calls.FileOptions(service=service)))
    if service:
        raise invalid("service", "does not go with a volume")
    return volumes.open_volume(caller, names["volume"], changes=isinstance(call, calls.Changing))


async def _download(
    request: HttpRequest, service: str | None, call: calls.ReadFile | calls.ReadTree
) -> sandbox_client.Answers:
    async with _open(request, service, call) as files:
        return await files.call(call)


async def _upload(
    files: FileSystem, call: calls.WriteFile | calls.WriteTree, body: AsyncIterator[archives.Piece]
) -> wire.FileWritten:
    end = await files.upload(call, body)
    return wire.FileWritten(end.path, end.size_bytes)


async def _entries(
    request: HttpRequest, service: str | None, call: calls.FileCall
) -> list[calls.Entry]:
    async with _open(request, service, call) as files:
        return await files.entries(call)


async def _one(request: HttpRequest, service: str | None, call: calls.FileCall) -> wire.FileInfo:
    return paths.describe((await _entries(request, service, call))[0])


async def _changes(answers: sandbox_client.Answers) -> AsyncGenerator[bytes, None]:
    async with aclosing(answers):
        yield sse.frame("started", {})
        try:
            while isinstance(answer := await anext(answers), calls.Change):
                yield sse.frame("change", wire.FileChange(answer.kind, *paths.shown(answer.name)))
        except sandbox_client.VmStopped:
            pass
        yield sse.frame("ended", {})


_OF_BOTH = [
    *(read_file, write_file, remove_file, stat_file, list_folder, make_folder, move_file),
    *(change_mode, read_archive, write_archive),
]
ROUTES: list[ControllerRouterHandler] = [
    Router("/sandboxes/{sandbox:str}", route_handlers=_OF_BOTH),
    Router("/volumes/{volume:str}", route_handlers=_OF_BOTH, opt={ID_SUFFIX: "_in_volume"}),
    watch_folder,
]
