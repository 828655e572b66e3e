"""Converts between tar and the link's entries and chunks, so that the guest needs no tar."""

import asyncio
import stat
import tarfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from sandlot_api.http.inputs import invalid
from sandlot_api.sandbox_client.connection import Answers
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls
from sandlot_shared.runtime import tar

MAX_MEMBERS = 1_000_000

_BATCH_BYTES = 256 * 1024
# The thread holds the GIL while it parses, so a batch has at most 64 headers.
_ENTRY_WEIGHT_BYTES = _BATCH_BYTES // 64
_MAX_NAME_BYTES = 4095
_BLOCK = tarfile.BLOCKSIZE
_TYPES = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}

Body = AsyncIterator[bytes]
Piece = bytes | calls.Entry


async def pack(answers: Answers) -> AsyncGenerator[bytes, None]:
    """Yields a tar archive.

    An error drops the client's connection, so a partial archive is never mistaken for a whole one.
    """
    out, written = bytearray(), 0
    async with aclosing(answers):
        while not isinstance(answer := await anext(answers), calls.Done):
            if isinstance(answer, calls.Entry):
                out += bytes(-(written + len(out)) % _BLOCK) + _header(answer)
            elif isinstance(answer, calls.Chunk):
                out += answer.data
            if len(out) >= _BATCH_BYTES:
                written += len(out)
                yield bytes(out)
                out.clear()
    yield bytes(out) + bytes(-(written + len(out)) % _BLOCK + 2 * _BLOCK)


def _header(entry: calls.Entry) -> bytes:
    member = tarfile.TarInfo(_text(entry.name))
    member.type = _TYPES.get(stat.S_IFMT(entry.mode), tarfile.REGTYPE)
    if member.isreg() and entry.target:
        member.type = tarfile.LNKTYPE
    member.mode, member.mtime = stat.S_IMODE(entry.mode), int(entry.modified_s)
    member.uid, member.gid, member.linkname = entry.uid, entry.gid, _text(entry.target)
    member.size = entry.size_bytes if member.isreg() else 0
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def unpack(
    body: Body, *, max_bytes: int | None = None, max_members: int = MAX_MEMBERS
) -> AsyncGenerator[Piece, None]:
    """Yields the archive's entries and their content. Raises `RequestError` if it is invalid."""
    return _in_thread(body, lambda source: _pieces(source, max_members, max_bytes))


async def check(open_body: Callable[[], Body], *, max_bytes: int, max_members: int) -> None:
    """Raises the errors that `unpack` would, but sooner for an archive that exceeds a limit."""

    def precheck(source: _Source) -> Iterator[Piece]:
        tar.precheck(source, max_members=max_members, max_bytes=max_bytes)
        yield from ()

    for read in (precheck, lambda source: _pieces(source, max_members, max_bytes)):
        async for _ in _in_thread(open_body(), read):
            pass


async def _in_thread(
    body: Body, read: Callable[["_Source"], Iterator[Piece]]
) -> AsyncGenerator[Piece, None]:
    """Runs `read` in a thread of its own, because tarfile only does blocking reads."""
    loop, source = asyncio.get_running_loop(), _Source(body)
    batches = _batches(read(source))
    thread = ThreadPoolExecutor(1)
    try:
        while batch := await loop.run_in_executor(thread, next, batches, None):
            for piece in batch:
                yield piece
    finally:
        source.give_up()
        thread.shutdown(wait=False)


class _Source:
    """A blocking reader, for a thread, of a body that the event loop receives."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._loop = asyncio.get_running_loop()
        self._unread = memoryview(b"")
        self._receiving: asyncio.Task[object] | None = None
        self._given_up = False

    def read(self, size: int) -> bytes:
        if not self._unread:
            receiving = asyncio.run_coroutine_threadsafe(self._receive(), self._loop)
            self._unread = memoryview(receiving.result())
        data, self._unread = bytes(self._unread[:size]), self._unread[size:]
        return data

    def give_up(self) -> None:
        self._given_up = True
        if self._receiving:
            self._receiving.cancel()

    async def _receive(self) -> bytes:
        self._receiving = asyncio.current_task()
        while not self._given_up and (chunk := await anext(self._body, None)) is not None:
            if chunk:
                return chunk
        return b""


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    try:
        for piece in pieces:
            batch.append(piece)
            size += len(piece) if isinstance(piece, bytes) else _ENTRY_WEIGHT_BYTES
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    except tar.TooLarge as error:
        raise RequestError(Code.TOO_LARGE, f"the archive passes a limit: {error}") from None
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise invalid("the body", f"is not a whole, uncompressed tar archive ({error})") from None
    yield batch


def _pieces(source: _Source, max_members: int, max_bytes: int | None) -> Iterator[Piece]:
    for member, content, _ in tar.members(source, max_members=max_members, max_bytes=max_bytes):
        if name := _relative(member.name):
            yield _entry(member, name)
        elif not member.isdir():
            raise invalid("the body", "holds a file without a name")
        while content and (data := content.read(_BATCH_BYTES)):
            yield data
    # Read to the end, because a compressed body has its checksum after the archive.
    while source.read(_BATCH_BYTES):
        pass


def _entry(member: tarfile.TarInfo, name: bytes) -> calls.Entry:
    kind, target = stat.S_IFREG, b""
    if member.isdir():
        kind = stat.S_IFDIR
    elif member.issym():
        kind, target = stat.S_IFLNK, _checked(member.linkname)
    elif member.islnk():
        target = _relative(member.linkname)
    elif not member.isreg():
        raise invalid("the body", f"{member.name!a} is a device or a pipe")
    if (member.issym() or member.islnk()) and not target:
        raise invalid("the body", f"{member.name!a} is a link to nothing")
    size_bytes, modified_s = member.size * member.isreg(), min(max(int(member.mtime), 0), 2**33)
    return calls.Entry(
        name, kind | stat.S_IMODE(member.mode & 0o7777), size_bytes, modified_s, target
    )


def _relative(name: str) -> bytes:
    """Makes the name relative to the destination, as tar does, and refuses `..`."""
    parts = [part for part in _checked(name).split(b"/") if part not in (b"", b".")]
    if b".." in parts:
        raise invalid("the body", f"{name!a} leads out of the folder")
    return b"/".join(parts)


def _checked(name: str) -> bytes:
    raw = name.encode(errors="surrogateescape")
    if b"\0" in raw or len(raw) > _MAX_NAME_BYTES:
        raise invalid("the body", f"{name[:100]!a} is not a path that Linux allows")
    return raw


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
