"""Paths in a guest are bytes. A URL carries any of them percent-encoded, and JSON carries text."""

import stat
from datetime import UTC, datetime, timedelta
from urllib.parse import quote_from_bytes, unquote_to_bytes

from sandlot_api.caller import HttpRequest
from sandlot_api.inputs import invalid
from sandlot_shared import calls, wire

_MAX_PATH_BYTES = 4095
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "symlink"}
_EPOCH = datetime.fromtimestamp(0, UTC)
_LATEST_S = 200 * 10**9


def from_query(request: HttpRequest, name: str = "path") -> bytes:
    pairs = (pair.partition(b"=") for pair in request.scope["query_string"].split(b"&"))
    values = [value for key, _, value in pairs if unquote_to_bytes(key) == name.encode()]
    if len(values) != 1:
        raise invalid(name, "give it once")
    if len(path := unquote_to_bytes(values[0].replace(b"+", b" "))) > _MAX_PATH_BYTES:
        raise invalid(name, f"is over the limit of {_MAX_PATH_BYTES} bytes")
    return path


def shown(path: bytes) -> tuple[str, str | None]:
    """As text, and percent-encoded if that text is not exact."""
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
