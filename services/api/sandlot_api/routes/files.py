"""Files inside a sandbox. Each route reads `path` as bytes, from the query itself."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated

from litestar import Response, delete, get, post, put
from litestar.params import Parameter
from litestar.response import Stream

from sandlot_api import archives, cursors, inside, paths, sse
from sandlot_api.caller import HttpRequest, caller_of
from sandlot_api.openapi import BYTES, takes
from sandlot_shared import calls, wire

Path = Annotated[str, Parameter(min_length=1, description="Absolute, or from the user's home.")]
User = Annotated[str | None, Parameter(min_length=1, max_length=255)]
Mode = Annotated[str, Parameter(pattern=r"^0?[0-7]{1,4}$", description="In octal.")]
OptionalMode = Annotated[str | None, Parameter(pattern=r"^0?[0-7]{1,4}$", description="In octal.")]
Depth = Annotated[int, Parameter(ge=1, le=1000, description="1 gives the folder's own entries.")]
TAR = "application/x-tar"


@get("/sandboxes/{sandbox:str}/files", media_type=BYTES)
async def read_file(request: HttpRequest, sandbox: str, path: Path, user: User = None) -> Stream:
    read = calls.ReadFile(paths.from_query(request), user)
    return Stream(
        inside.content(await inside.call(caller_of(request), sandbox, read)), media_type=BYTES
    )


@put("/sandboxes/{sandbox:str}/files", operation_class=takes(bytes))
async def write_file(
    request: HttpRequest, sandbox: str, path: Path, user: User = None, mode: OptionalMode = None
) -> wire.FileWritten:
    """Creates missing folders, and replaces an existing file only once all has arrived."""
    write = calls.WriteFile(paths.from_query(request), user, mode=int(mode, 8) if mode else None)
    return await _upload(request, sandbox, write, request.stream())


@delete("/sandboxes/{sandbox:str}/files")
async def remove_file(
    request: HttpRequest, sandbox: str, path: Path, user: User = None, recursive: bool = False
) -> None:
    """A folder needs `recursive`."""
    caller, target = caller_of(request), paths.from_query(request)
    if recursive:
        await inside.collect(caller, sandbox, calls.RemoveTree(target, user), calls.Entry)
    else:
        await inside.do(caller, sandbox, calls.RemoveFile(target, user))


@get("/sandboxes/{sandbox:str}/files/stat")
async def stat_file(
    request: HttpRequest, sandbox: str, path: Path, user: User = None
) -> wire.FileInfo:
    """Of a symlink, the link itself."""
    return await _one(request, sandbox, calls.LookAt(paths.from_query(request), user))


@get("/sandboxes/{sandbox:str}/files/list")
async def list_folder(
    request: HttpRequest,
    sandbox: str,
    path: Path,
    user: User = None,
    depth: Depth = 1,
    cursor: str | None = None,
    limit: Annotated[int, Parameter(ge=1, le=10_000)] = 1000,
) -> wire.Page[wire.FileInfo]:
    """Depth first, by name."""
    caller = caller_of(request)
    skipped = cursors.number(caller.store.region, cursor) or 0
    listing = calls.ListFolder(
        paths.from_query(request), user, depth=depth, skipped=skipped, most=limit + 1
    )
    found = await inside.collect(caller, sandbox, listing, calls.Entry)
    more = cursors.encode(caller.store.region, skipped + limit) if found[limit:] else None
    return wire.Page([paths.describe(entry) for entry in found[:limit]], more)


@post("/sandboxes/{sandbox:str}/files/mkdir", status_code=200)
async def make_folder(
    request: HttpRequest, sandbox: str, path: Path, user: User = None, mode: OptionalMode = None
) -> wire.FileInfo:
    """With its parents. A folder that is there already is no error."""
    make = calls.MakeFolder(paths.from_query(request), user, mode=int(mode, 8) if mode else None)
    return await _one(request, sandbox, make)


@post("/sandboxes/{sandbox:str}/files/move", status_code=200)
async def move_file(
    request: HttpRequest, sandbox: str, path: Path, to: Path, user: User = None
) -> wire.FileInfo:
    """Renames within one filesystem, in place of a file that has the new name."""
    move = calls.Move(paths.from_query(request), user, to=paths.from_query(request, "to"))
    return await _one(request, sandbox, move)


@post("/sandboxes/{sandbox:str}/files/chmod", status_code=200)
async def change_mode(
    request: HttpRequest, sandbox: str, path: Path, mode: Mode, user: User = None
) -> wire.FileInfo:
    change = calls.ChangeMode(paths.from_query(request), user, mode=int(mode, 8))
    return await _one(request, sandbox, change)


@get("/sandboxes/{sandbox:str}/files/events", media_type=sse.MEDIA_TYPE)
async def watch_folder(
    request: HttpRequest, sandbox: str, path: Path, user: User = None, recursive: bool = False
) -> Response[str]:
    """The events `started`, then `change`, and `ended` once the folder or the VM is gone."""
    watch = calls.WatchFolder(paths.from_query(request), user, recursive=recursive)
    return sse.respond(_changes(await inside.call(caller_of(request), sandbox, watch)))


@get("/sandboxes/{sandbox:str}/archive", media_type=TAR)
async def read_archive(request: HttpRequest, sandbox: str, path: Path, user: User = None) -> Stream:
    """What is in the folder, with its modes, times and symlinks."""
    read = calls.ReadTree(paths.from_query(request), user)
    answers = await inside.call(caller_of(request), sandbox, read)
    return Stream(archives.pack(answers), media_type=TAR)


@put("/sandboxes/{sandbox:str}/archive", operation_class=takes(bytes))
async def write_archive(
    request: HttpRequest, sandbox: str, path: Path, user: User = None
) -> wire.FileWritten:
    """Unpacks a tar stream into the folder. Each file is replaced whole, one after the other."""
    write = calls.WriteTree(paths.from_query(request), user)
    return await _upload(request, sandbox, write, archives.unpack(request.stream()))


async def _upload(
    request: HttpRequest, sandbox: str, call: calls.Call, body: AsyncIterator[archives.Piece]
) -> wire.FileWritten:
    end = await inside.upload(caller_of(request), sandbox, call, body)
    return wire.FileWritten(end.path, end.size_bytes)


async def _one(request: HttpRequest, sandbox: str, call: calls.Call) -> wire.FileInfo:
    return paths.describe(await inside.one(caller_of(request), sandbox, call, calls.Entry))


async def _changes(answers: inside.Answers) -> AsyncGenerator[bytes, None]:
    async with aclosing(answers):
        yield sse.frame("started", {})
        try:
            while isinstance(answer := await anext(answers), calls.Change):
                yield sse.frame("change", wire.FileChange(answer.kind, *paths.shown(answer.name)))
        except inside.VmStopped:
            pass
        yield sse.frame("ended", {})


ROUTES = [
    *(read_file, write_file, remove_file, stat_file, list_folder, make_folder, move_file),
    *(change_mode, watch_folder, read_archive, write_archive),
]
