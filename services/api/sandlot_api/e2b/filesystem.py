"""E2B's filesystem service, implemented with our file calls."""

import secrets
import stat
from contextlib import aclosing
from typing import Annotated, Any

from litestar import Response, post
from msgspec import Meta

from sandlot_api import sandbox_client
from sandlot_api.e2b import rpc
from sandlot_api.e2b.bodies import Body, Json
from sandlot_api.e2b.errors import E2bError
from sandlot_api.e2b.rpc import Call, Messages, Method
from sandlot_api.http import paths
from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.scopes import USE
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls
from sandlot_shared.protocol.wire.inside import MAX_PATH_BYTES

FILE_OPTIONS = calls.FileOptions(
    from_home=True, as_root=True, in_place=True, detailed=True, with_metadata=True
)

_MAX_ENTRIES = 100_000
_FILE_TYPES = {stat.S_IFREG: "FILE_TYPE_FILE", stat.S_IFDIR: "FILE_TYPE_DIRECTORY"}
_EVENT_TYPES = {
    "created": "EVENT_TYPE_CREATE",
    "written": "EVENT_TYPE_WRITE",
    "removed": "EVENT_TYPE_REMOVE",
    "moved_away": "EVENT_TYPE_RENAME",
    "attributes_changed": "EVENT_TYPE_CHMOD",
}


class Path(Body):
    path: str = ""


class Move(Body):
    source: str = ""
    destination: str = ""


class ListDir(Path):
    depth: Annotated[int, Meta(lt=2**32)] = 1


class Watch(Path):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False
    """Ignored: network mounts are always allowed."""


class Watcher(Body):
    watcher_id: Annotated[str, Meta(max_length=2 * MAX_PATH_BYTES)]


def raw(path: str) -> bytes:
    if len(encoded := path.encode(errors="replace")) > MAX_PATH_BYTES:
        raise E2bError(400, f"a path is over the limit of {MAX_PATH_BYTES} bytes")
    return encoded or b"~"


async def _stat(call: Call, message: Path) -> Json:
    return {"entry": _entry(await _stat_entry(call, raw(message.path)))}


async def _make_dir(call: Call, message: Path) -> Json:
    if there := await _stat_if_exists(call, raw(message.path)):
        if _entry(there)["type"] == _FILE_TYPES[stat.S_IFDIR]:
            raise E2bError(409, f"the directory {message.path} already exists")
        raise E2bError(400, f"{message.path} already exists, and is not a directory")
    make = calls.MakeFolder(raw(message.path), call.user, FILE_OPTIONS)
    return {
        "entry": _entry(
            await sandbox_client.collect_one(call.caller, call.sandbox.id, make, calls.Entry)
        )
    }


async def _move(call: Call, message: Move) -> Json:
    move = calls.Move(raw(message.source), call.user, FILE_OPTIONS, raw(message.destination))
    return {
        "entry": _entry(
            await sandbox_client.collect_one(call.caller, call.sandbox.id, move, calls.Entry)
        )
    }


async def _remove(call: Call, message: Path) -> Json:
    try:
        remove = calls.RemoveTree(
            raw(message.path) if message.path else b"", call.user, FILE_OPTIONS
        )
        await sandbox_client.collect(call.caller, call.sandbox.id, remove, calls.Entry)
    except RequestError as refusal:
        if refusal.code != Code.FILE_NOT_FOUND:
            raise
    return {}


async def _list_dir(call: Call, message: ListDir) -> Json:
    depth = max(message.depth, 1)
    listing = calls.ListFolder(
        raw(message.path), call.user, FILE_OPTIONS, depth, most=_MAX_ENTRIES + 1
    )
    found = await sandbox_client.collect(call.caller, call.sandbox.id, listing, calls.Entry)
    if len(found) > _MAX_ENTRIES:
        raise E2bError(413, f"{message.path} has more than {_MAX_ENTRIES} entries at this depth")
    return {"entries": [_entry(each) for each in found]}


async def _watch_dir(call: Call, message: Watch) -> Messages:
    watch = calls.WatchFolder(raw(message.path), call.user, FILE_OPTIONS, message.recursive)
    async with aclosing(await sandbox_client.call(call.caller, call.sandbox.id, watch)) as answers:
        yield {"start": {}}
        while isinstance(answer := await anext(answers), calls.Change):
            folder = watch.path if message.include_entry else None
            yield {"filesystem": await _event(call, answer, folder)}


async def _create_watcher(call: Call, message: Watch) -> Json:
    """Starts a watch in the guest.

    If events must include entries, the watcher's id carries the folder, because the api keeps no
    state.
    """
    watch_id, path = secrets.token_hex(8), raw(message.path)
    keep = calls.KeepWatch(path, call.user, FILE_OPTIONS, message.recursive, watch_id)
    await sandbox_client.collect(call.caller, call.sandbox.id, keep, calls.Entry)
    return {"watcherId": f"{watch_id}:{path.decode()}" if message.include_entry else watch_id}


async def _get_watcher_events(call: Call, message: Watcher) -> Json:
    watch_id, _, folder = message.watcher_id.partition(":")
    take = calls.TakeChanges(watch_id)
    try:
        changes = await sandbox_client.collect(call.caller, call.sandbox.id, take, calls.Change)
    except RequestError as refusal:
        # To its client, a watcher that is polled is one long call.
        if refusal.code == Code.WRONG_STATE:
            raise sandbox_client.VmStopped from None
        raise
    return {"events": [await _event(call, each, folder.encode() or None) for each in changes]}


async def _remove_watcher(call: Call, message: Watcher) -> Json:
    take = calls.TakeChanges(message.watcher_id.partition(":")[0], is_last=True)
    await sandbox_client.collect(call.caller, call.sandbox.id, take, calls.Change)
    return {}


async def _stat_entry(call: Call, path: bytes) -> calls.Entry:
    look = calls.StatFile(path, call.user, FILE_OPTIONS)
    return await sandbox_client.collect_one(call.caller, call.sandbox.id, look, calls.Entry)


async def _stat_if_exists(call: Call, path: bytes) -> calls.Entry | None:
    try:
        return await _stat_entry(call, path)
    except RequestError as refusal:
        if refusal.code != Code.FILE_NOT_FOUND:
            raise
        return None


async def _event(call: Call, change: calls.Change, folder: bytes | None) -> Json:
    if change.kind not in _EVENT_TYPES:
        raise E2bError(500, "changes came faster than they were read, and some are lost")
    event = {"name": paths.shown(change.name)[0], "type": _EVENT_TYPES[change.kind]}
    if folder is None or change.kind in ("removed", "moved_away"):
        return event
    entry = await _stat_if_exists(call, b"%b/%b" % (folder, change.name))
    return event | {"entry": _entry(entry)} if entry else event


def _entry(entry: calls.Entry) -> Json:
    """Describes an entry. A symlink gets the type of its target."""
    info, details = paths.describe(entry), entry.details
    if details is None:
        raise E2bError(500, "the sandbox's agent left out an entry's details")
    is_link = info.type == "symlink"
    other = "FILE_TYPE_SYMLINK" if is_link else "FILE_TYPE_UNSPECIFIED"
    described = {
        "name": info.name,
        "path": info.path,
        "type": _FILE_TYPES.get(stat.S_IFMT(details.real_mode), other),
        "size": str(info.size_bytes),
        "mode": (details.real_mode or entry.mode) & 0o777,
        "permissions": stat.filemode(entry.mode),
        "owner": details.owner,
        "group": details.group,
        "modifiedTime": info.modified_at,
        "metadata": details.metadata,
    }
    target = paths.shown(details.real_path or entry.target)[0]
    return described | ({"symlinkTarget": target, "isSymlink": True} if is_link else {})


_METHODS = {
    "Stat": Method(Path, _stat),
    "MakeDir": Method(Path, _make_dir),
    "Move": Method(Move, _move),
    "Remove": Method(Path, _remove),
    "ListDir": Method(ListDir, _list_dir),
    "WatchDir": Method(Watch, _watch_dir, {"keepalive": {}}),
    "CreateWatcher": Method(Watch, _create_watcher),
    "GetWatcherEvents": Method(Watcher, _get_watcher_events),
    "RemoveWatcher": Method(Watcher, _remove_watcher),
}


@post("/filesystem.Filesystem/{method:str}", opt=USE, status_code=200)
async def call_filesystem(request: HttpRequest, method: str) -> Response[Any]:
    return await rpc.serve(request, _METHODS, method)


ROUTES = [call_filesystem]
