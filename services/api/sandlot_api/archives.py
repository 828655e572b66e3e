"""Turns tar into a guest's entries and chunks, and back. The guest needs no tar of its own."""

import asyncio
import stat
import tarfile
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from sandlot_api.inputs import invalid
from sandlot_api.inside import Answers
from sandlot_shared import calls

_BATCH_BYTES = 256 * 1024
# tarfile reads a member's extended headers into memory, however large they claim to be.
_MAX_HEADER_BYTES = 1024 * 1024
_MAX_NAME_BYTES = 4095
_BLOCK = tarfile.BLOCKSIZE
_TYPES = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}

Piece = bytes | calls.Entry


async def pack(answers: Answers) -> AsyncGenerator[bytes, None]:
    """An error here drops the connection, so that a part never passes for the whole."""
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


async def unpack(body: AsyncIterator[bytes]) -> AsyncGenerator[Piece, None]:
    """Raises `Refusal`. tarfile can only block, so it gets a thread of its own."""
    loop, source = asyncio.get_running_loop(), _Source(body)
    batches = _batches(source)
    thread = ThreadPoolExecutor(1)
    try:
        while batch := await loop.run_in_executor(thread, next, batches, None):
            for piece in batch:
                yield piece
    finally:
        source.give_up()
        thread.shutdown(wait=False)


class _Source:
    """Lets a thread read what the loop receives."""

    def __init__(self, body: AsyncIterator[bytes]) -> None:
        self.allowance = _MAX_HEADER_BYTES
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
        self.allowance -= len(data)
        if self.allowance < 0:
            raise tarfile.ReadError("a member's header is too large")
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


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_Member":
        """By itself, tarfile takes a header that is cut off or damaged for the archive's end."""
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(_BLOCK):
                raise
            raise tarfile.ReadError(str(error)) from None


def _batches(source: _Source) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    try:
        for piece in _pieces(source):
            batch.append(piece)
            size += len(piece) if isinstance(piece, bytes) else _BLOCK
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise invalid("the body", f"is not a whole, uncompressed tar archive ({error})") from None
    yield batch


def _pieces(source: _Source) -> Iterator[Piece]:
    options = {"tarinfo": _Member, "encoding": "utf-8", "bufsize": 64 * 1024}
    with tarfile.open(fileobj=source, mode="r|", **options) as archive:  # type: ignore[call-overload]
        while member := archive.next():
            archive.members.clear()
            archive.pax_headers.clear()
            source.allowance = member.size + _MAX_HEADER_BYTES
            if name := _inside(member.name):
                yield _entry(member, name)
            elif not member.isdir():
                raise invalid("the body", "holds a file without a name")
            if member.isreg():
                content = archive.extractfile(member)
                yield from iter(lambda: content.read(_BATCH_BYTES), b"")  # noqa: B023
            source.allowance = _MAX_HEADER_BYTES


def _entry(member: tarfile.TarInfo, name: bytes) -> calls.Entry:
    kind, target = stat.S_IFREG, b""
    if member.isdir():
        kind = stat.S_IFDIR
    elif member.issym():
        kind, target = stat.S_IFLNK, _checked(member.linkname)
    elif member.islnk():
        target = _inside(member.linkname)
    elif not member.isreg():
        raise invalid("the body", f"{member.name!a} is a device or a pipe")
    if (member.issym() or member.islnk()) and not target:
        raise invalid("the body", f"{member.name!a} is a link to nothing")
    if not 0 <= member.size < 2**63:
        raise ValueError("a size is out of range")
    size_bytes, modified_s = member.size * member.isreg(), min(max(int(member.mtime), 0), 2**33)
    return calls.Entry(
        name, kind | stat.S_IMODE(member.mode & 0o7777), size_bytes, modified_s, target
    )


def _inside(name: str) -> bytes:
    """As tar does, this takes an absolute name from the destination."""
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
