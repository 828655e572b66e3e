"""The plain HTTP routes into a sandbox: its health, and files' contents."""

import posixpath
import re
from collections.abc import AsyncIterator

import multipart
from litestar import get, post
from litestar.response import Stream

from sandlot_api import sandbox_client
from sandlot_api.e2b import views
from sandlot_api.e2b.bodies import Json
from sandlot_api.e2b.compression import gunzipped, peek
from sandlot_api.e2b.errors import NotRunning, unsupported
from sandlot_api.e2b.filesystem import FILE_OPTIONS, raw
from sandlot_api.e2b.tokens import sandbox_of
from sandlot_api.http import inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.openapi import BYTES
from sandlot_api.http.scopes import USE
from sandlot_api.sandbox_client import waking
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls

_MAX_FILES = 100_000
_MAX_PART_HEADER_BYTES = 16 * 1024
# A body is read only as fast as the guest accepts it. Parts that are not files have no such
# backpressure, so their size is limited.
_MAX_UNUSED_BYTES = 1024 * 1024
_METADATA_HEADER = b"x-metadata-"
# What is left of an attribute's name after `user.e2b.`.
_MAX_KEY_BYTES = 246
# ext4 keeps a file's attributes in one block of 4096 bytes, with a header and padding for each.
_MAX_METADATA_BYTES = 4060
_KEY_OVERHEAD_BYTES = 26

# A part's headers, a piece of its content, or None at its end.
_Parts = AsyncIterator[multipart.MultipartSegment | bytes | None]


@get("/health", opt=USE, status_code=204)
async def health(request: HttpRequest) -> None:
    if not views.is_there(sandbox := sandbox_of(request)):
        raise NotRunning
    if sandbox.state != "running":
        caller = caller_of(request)
        await waking.until_running(caller, await caller.sandbox(sandbox.id), wake=True)


@get("/files", opt=USE)
async def download(request: HttpRequest, path: str, username: str | None = None) -> Stream:
    """Served as plain bytes, never as a page, because a signed URL is on the API's origin."""
    read = calls.ReadFile(raw(path), username, FILE_OPTIONS)
    answers = await sandbox_client.call(caller_of(request), sandbox_of(request).id, read)
    headers = {"X-Content-Type-Options": "nosniff"}
    return Stream(sandbox_client.file_chunks(answers), media_type=BYTES, headers=headers)


@post("/files", opt=USE, status_code=200)
async def upload(request: HttpRequest, path: str = "", username: str | None = None) -> list[Json]:
    metadata = _metadata(request)

    async def write(target: str, content: AsyncIterator[bytes]) -> Json:
        if not target:
            raise inputs.invalid("path", "give it in the query, or as each part's filename")
        call = calls.WriteFile(raw(target), username, FILE_OPTIONS, metadata=metadata)
        end = await sandbox_client.upload(caller_of(request), sandbox_of(request).id, call, content)
        written = posixpath.normpath(end.path)
        entry: Json = {"name": posixpath.basename(written), "type": "file", "path": written}
        # Clients that know no metadata fail on the key.
        return entry | {"metadata": metadata} if metadata else entry

    body: AsyncIterator[bytes] = request.stream()
    if (encoding := request.headers.get("content-encoding", "identity")) == "gzip":
        disk_bytes = sandbox_of(request).spec.size.disk_mib * 1024**2
        # The file is written in place, so a gzip bomb must be refused before the guest opens it.
        _, body = await peek(gunzipped(body, disk_bytes))
    elif encoding != "identity":
        raise unsupported(f"the Content-Encoding {encoding}")
    media_type, options = multipart.parse_options_header(request.headers.get("content-type", ""))
    if media_type != "multipart/form-data":
        return [await write(path, body)]
    parts, written = _parts(body, options.get("boundary", "")), []
    async for part in parts:
        if isinstance(part, multipart.MultipartSegment) and part.name == "file":
            written.append(await write(path or part.filename or "", _content(parts)))
    return written


def _metadata(request: HttpRequest) -> dict[str, str]:
    """Of a header that is repeated, the first counts, as in E2B."""
    metadata: dict[str, str] = {}
    for name, value in request.scope["headers"]:
        if name.startswith(_METADATA_HEADER) and (key := name.removeprefix(_METADATA_HEADER)):
            if len(key) > _MAX_KEY_BYTES:
                raise inputs.invalid("metadata", f"has a key of over {_MAX_KEY_BYTES} bytes")
            if not re.fullmatch(rb"[ -~]*", key + value):
                raise inputs.invalid("metadata", "must be printable ASCII")
            metadata.setdefault(key.decode(), value.decode())
    size_bytes = sum(len(key) + len(value) + _KEY_OVERHEAD_BYTES for key, value in metadata.items())
    if size_bytes > _MAX_METADATA_BYTES:
        why = f"is over {_MAX_METADATA_BYTES} bytes, counting {_KEY_OVERHEAD_BYTES} for each key"
        raise inputs.invalid("metadata", why)
    return metadata


async def _parts(body: AsyncIterator[bytes], boundary: str) -> _Parts:
    files = unused_bytes = 0
    is_file = False
    try:
        with multipart.PushMultipartParser(
            boundary, max_header_size=_MAX_PART_HEADER_BYTES
        ) as parser:
            async for chunk in body:
                unused_bytes += len(chunk)
                for event in parser.parse(chunk) if chunk else ():
                    if isinstance(event, multipart.MultipartSegment):
                        files += (is_file := event.name == "file")
                    elif event and is_file:
                        unused_bytes -= len(event)
                    if files > _MAX_FILES:
                        raise RequestError(
                            Code.TOO_LARGE, f"the body has more than {_MAX_FILES} files"
                        )
                    yield bytes(event) if isinstance(event, bytearray) else event
                if unused_bytes > _MAX_UNUSED_BYTES + files * _MAX_PART_HEADER_BYTES:
                    why = f"the body has more than {_MAX_UNUSED_BYTES} bytes besides its files"
                    raise RequestError(Code.TOO_LARGE, why)
    except multipart.MultipartError as error:
        raise inputs.invalid("the body", f"is not valid multipart ({error})") from None


async def _content(parts: _Parts) -> AsyncIterator[bytes]:
    while isinstance(piece := await anext(parts), bytes):
        yield piece


ROUTES = [health, download, upload]
