"""The files of one of E2B's volumes, for the holder of its token. No permission is checked."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated

from litestar import delete, get, patch, post, put
from litestar.params import Parameter
from litestar.response import Stream
from msgspec import Meta

from sandlot_api import sandbox_client
from sandlot_api.e2b import bodies, tokens
from sandlot_api.e2b.bodies import Body, Json
from sandlot_api.e2b.errors import E2bError
from sandlot_api.http import paths
from sandlot_api.http.caller import HttpRequest, admit_caller, backend_of, caller_of
from sandlot_api.http.openapi import BYTES
from sandlot_api.http.scopes import USE
from sandlot_api.routes.files import Depth, Path
from sandlot_api.sandbox_client import volumes
from sandlot_api.sandbox_client.file_system import FileSystem
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls

_LAST_ID, _MAX_MODE = 2**32 - 2, 0o7777
_MAX_ENTRIES = 100_000
_TYPES = {"folder": "directory", "other": "unknown"}

Id = Annotated[int | None, Parameter(ge=0, le=_LAST_ID)]
Mode = Annotated[int | None, Parameter(ge=0, le=_MAX_MODE)]


class Attributes(Body):
    uid: Annotated[int, Meta(ge=0, le=_LAST_ID)] | None = None
    gid: Annotated[int, Meta(ge=0, le=_LAST_ID)] | None = None
    mode: Annotated[int, Meta(ge=0, le=_MAX_MODE)] | None = None


async def admit(request: HttpRequest) -> None:
    backend, token = backend_of(request), request.headers.get("authorization", "").partition(" ")[2]
    grant = tokens.verify(backend, "volume", token)
    if grant is None or grant.subject != request.path_params["volume"]:
        raise E2bError(401, "send the volume's token as Authorization: Bearer TOKEN")
    admit_caller(request, await tokens.admission_of(backend, grant))


@get("/file", opt=USE)
async def read_file(request: HttpRequest, path: Path) -> Stream:
    async with _open(request, changes=False) as files:
        answers = await files.call(calls.ReadFile(paths.from_query(request)))
    return Stream(sandbox_client.file_chunks(answers), media_type=BYTES)


@put("/file", opt=USE, status_code=201)
async def write_file(
    request: HttpRequest,
    path: Path,
    uid: Id = None,
    gid: Id = None,
    mode: Mode = None,
    force: bool = True,
) -> Json:
    target = paths.from_query(request)
    async with _open(request, changes=True) as files:
        if not force:
            await _refuse_existing(files, target)
        await files.upload(calls.WriteFile(target, mode=mode), request.stream())
        return await _set_attributes(files, target, Attributes(uid=uid, gid=gid, mode=mode))


@post("/dir", opt=USE)
async def make_folder(
    request: HttpRequest,
    path: Path,
    uid: Id = None,
    gid: Id = None,
    mode: Mode = None,
    force: bool = True,
) -> Json:
    target = paths.from_query(request)
    async with _open(request, changes=True) as files:
        if not force:
            await _refuse_existing(files, target)
        await files.entries(calls.MakeFolder(target))
        return await _set_attributes(files, target, Attributes(uid=uid, gid=gid, mode=mode))


@get("/dir", opt=USE)
async def list_folder(request: HttpRequest, path: Path, depth: Depth = 1) -> list[Json]:
    listing = calls.ListFolder(paths.from_query(request), depth=depth, most=_MAX_ENTRIES + 1)
    async with _open(request, changes=False) as files:
        found = await files.entries(listing)
    if len(found) > _MAX_ENTRIES:
        raise RequestError(Code.TOO_LARGE, f"{path} has over {_MAX_ENTRIES} entries, the limit")
    return [_view(each) for each in found]


@get("/path", opt=USE)
async def stat_path(request: HttpRequest, path: Path) -> Json:
    async with _open(request, changes=False) as files:
        return _view((await files.entries(calls.StatFile(paths.from_query(request))))[0])


@patch("/path", opt=USE)
async def update_path(request: HttpRequest, path: Path) -> Json:
    target, wanted = paths.from_query(request), await bodies.read(request, Attributes)
    async with _open(request, changes=True) as files:
        return await _set_attributes(files, target, wanted)


@delete("/path", opt=USE)
async def remove_path(request: HttpRequest, path: Path) -> None:
    async with _open(request, changes=True) as files:
        await files.entries(calls.RemoveTree(paths.from_query(request)))


def _open(request: HttpRequest, *, changes: bool) -> AbstractAsyncContextManager[FileSystem]:
    volume_id = request.path_params["volume"]
    return volumes.open_volume(caller_of(request), volume_id, changes=changes, as_root=True)


async def _refuse_existing(files: FileSystem, path: bytes) -> None:
    try:
        await files.entries(calls.StatFile(path))
    except RequestError as error:
        if error.code != Code.FILE_NOT_FOUND:
            raise
    else:
        raise E2bError(409, f"{paths.shown(path)[0]} exists already, and force is false")


async def _set_attributes(files: FileSystem, path: bytes, wanted: Attributes) -> Json:
    """The mode comes last, because a change of owner clears the set-user-ID bit."""
    if (wanted.uid, wanted.gid) != (None, None):
        await files.entries(calls.ChangeOwner(path, uid=wanted.uid, gid=wanted.gid))
    last = calls.StatFile(path) if wanted.mode is None else calls.ChangeMode(path, mode=wanted.mode)
    return _view((await files.entries(last))[0])


def _view(entry: calls.Entry) -> Json:
    info = paths.describe(entry)
    return {
        "name": info.name,
        "path": info.path,
        "type": _TYPES.get(info.type, info.type),
        "size": info.size_bytes,
        "mode": info.mode,
        "uid": info.uid,
        "gid": info.gid,
        **dict.fromkeys(("atime", "mtime", "ctime"), info.modified_at),
        **({"target": info.target} if info.target else {}),
    }


ROUTES = [read_file, write_file, make_folder, list_folder, stat_path, update_path, remove_path]
