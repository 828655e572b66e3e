"""Converts guest paths, which are bytes, from percent-encoded URLs and to text for JSON."""

import stat
from datetime import UTC, datetime, timedelta
from urllib.parse import quote_from_bytes, unquote_to_bytes

from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.inputs import invalid
from sandlot_shared.protocol import calls, wire
from sandlot_shared.protocol.wire.inside import MAX_PATH_BYTES

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "symlink"}
_EPOCH = datetime.fromtimestamp(0, UTC)
_LATEST_S = 200 * 10**9


def from_query(request: HttpRequest, name: str = "path") -> bytes:
    pairs = (pair.partition(b"=") for pair in request.scope["query_string"].split(b"&"))
    values = [value for key, _, value in pairs if unquote_to_bytes(key) == name.encode()]
    if len(values) != 1:
        raise invalid(name, "give it once")
    if len(path := unquote_to_bytes(values[0].replace(b"+", b" "))) > MAX_PATH_BYTES:
        raise invalid(name, f"is over the limit of {MAX_PATH_BYTES} bytes")
    return path


def shown(path: bytes) -> tuple[str, str | None]:
    """Returns the path as text, and also percent-encoded if it is not valid UTF-8."""
    text = path.decode(errors="replace")
    return text, None if text.encode() == path else quote_from_bytes(path)


def describe(entry: calls.Entry) -> wire.FileInfo:
    path, raw_path = shown(entry.name)
    modified_s = min(max(entry.modified_s, 0), _LATEST_S)
    return wire.FileInfo(
        name=path.rpartition("/")[2],
        path=path,
        raw_path=raw_path,
        type=_TYPES.get(stat.S_IFMT(entry.mode), "other"),
        size_bytes=entry.size_bytes,
        mode=stat.S_IMODE(entry.mode),
        uid=entry.uid,
        gid=entry.gid,
        modified_at=_EPOCH + timedelta(seconds=modified_s),
        target=shown(entry.target)[0] or None,
    )
