"""The plain HTTP routes into a sandbox: its health, and files' contents."""

import posixpath
from collections.abc import AsyncIterator

import multipart
from litestar import get, post
from litestar.response import Stream

from sandlot_api import inputs, inside, waking
from sandlot_api.caller import HttpRequest, caller_of
from sandlot_api.e2b import views
from sandlot_api.e2b.bodies import Json
from sandlot_api.e2b.compression import gunzipped
from sandlot_api.e2b.errors import NotRunning, unsupported
from sandlot_api.e2b.filesystem import MANNER, raw
from sandlot_api.e2b.tokens import sandbox_of
from sandlot_api.openapi import BYTES
from sandlot_shared import calls

# A part's head, a piece of its content, or None at its end.
_Parts = AsyncIterator[multipart.MultipartSegment | bytes | None]


@get("/health", status_code=204)
async def health(request: HttpRequest) -> None:
    if not views.is_there(sandbox := sandbox_of(request)):
        raise NotRunning
    if sandbox.state != "running":
        caller = caller_of(request)
        await waking.until_running(caller, await caller.sandbox(sandbox.id), wake=True)


@get("/files")
async def download(request: HttpRequest, path: str, username: str | None = None) -> Stream:
    """Never as a page: a signed URL is on the API's own origin."""
    read = calls.ReadFile(raw(path), username, MANNER)
    answers = await inside.call(caller_of(request), sandbox_of(request).id, read)
    headers = {"X-Content-Type-Options": "nosniff"}
    return Stream(inside.content(answers), media_type=BYTES, headers=headers)


@post("/files", status_code=200)
async def upload(request: HttpRequest, path: str = "", username: str | None = None) -> list[Json]:
    if any(name.startswith("x-metadata-") for name in request.headers):
        raise unsupported("metadata on files")

    async def write(target: str, content: AsyncIterator[bytes]) -> Json:
        if not target:
            raise inputs.invalid("path", "give it in the query, or as each part's filename")
        call = calls.WriteFile(raw(target), username, MANNER)
        end = await inside.upload(caller_of(request), sandbox_of(request).id, call, content)
        written = posixpath.normpath(end.path)
        return {"name": posixpath.basename(written), "type": "file", "path": written}

    body: AsyncIterator[bytes] = request.stream()
    if (encoding := request.headers.get("content-encoding", "identity")) == "gzip":
        body = gunzipped(body)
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


async def _parts(body: AsyncIterator[bytes], boundary: str) -> _Parts:
    try:
        with multipart.PushMultipartParser(boundary, max_header_size=16 * 1024) as parser:
            async for chunk in body:
                for event in parser.parse(chunk) if chunk else ():
                    yield bytes(event) if isinstance(event, bytearray) else event
    except multipart.MultipartError as error:
        raise inputs.invalid("the body", f"is not valid multipart ({error})") from None


async def _content(parts: _Parts) -> AsyncIterator[bytes]:
    while isinstance(piece := await anext(parts), bytes):
        yield piece


ROUTES = [health, download, upload]
