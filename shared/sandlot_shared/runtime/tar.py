"""Reads a tar archive that may be damaged or hostile, in one pass. Every function here blocks.

`tarfile` rejects a bad header only when it opens an archive. Later it treats one as the end, and
silently omits the files after it. It also reads an extended header into memory, however large that
claims to be, and remembers every member. So this module opens each member as an archive of its own,
through a file object that counts what is read, and looks for the end itself.

The SDK and the image unpacker use this module too, so it imports only the standard library.
"""

import io
import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple, Protocol

MAX_HEADER_BYTES = 1024 * 1024
MAX_CONTEXT_MEMBERS = 200_000

# The header budget for each member that the limit allows. A pax member takes 1536 bytes, and about
# five records.
_MEAN_HEADER_BYTES = 2048
_MEAN_RECORDS = 16
_BLOCK = tarfile.BLOCKSIZE
_SKIP_BYTES = 256 * 1024
_EXTENSIONS = b"xXgLK"


class TooLarge(tarfile.ReadError):
    """The archive exceeds a limit, though it may be valid."""


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Member(NamedTuple):
    info: tarfile.TarInfo
    content: IO[bytes] | None
    """A regular file's content. It can be read until the next member is requested."""
    content_offset: int
    """The content's offset from the start of the archive."""


def members(
    source: Readable,
    *,
    max_members: int,
    max_bytes: int | None = None,
    needs_end_marker: bool = True,
) -> Iterator[Member]:
    """Yields the archive's members. Raises `tarfile.ReadError`, as reading their content may.

    `max_bytes` limits the total size of the files, counting the holes of sparse ones. It is checked
    before a file is read. Without `needs_end_marker`, the archive may stop after any complete file.
    """
    view = _MemberView(source, max_members)
    count = total_bytes = 0
    while view.start_member(needs_end_marker):
        if (count := count + 1) > max_members:
            raise _too_many(max_members)
        archive, info = _open(view)
        view.is_in_header = False
        # The content of a member whose type tarfile does not know is skipped.
        has_content = not (info.isdir() or info.issym() or info.islnk() or info.isdev())
        stored_bytes = _stored_bytes(info) * has_content
        total_bytes += max(info.size, stored_bytes) if has_content else 0
        if max_bytes is not None and total_bytes > max_bytes:
            raise _too_large(max_bytes)
        content = archive.extractfile(info) if info.isreg() else None
        yield Member(info, content, view.start + info.offset_data)
        view.seek(info.offset_data + stored_bytes)


def precheck(source: Readable, *, max_members: int, max_bytes: int | None = None) -> None:
    """Raises `TooLarge` much sooner than `members` would, by reading two fields of each header.

    It gives up without an error at anything that it does not understand, so the caller must still
    use `members`.
    """
    view = _MemberView(source, max_members)
    count = total_bytes = 0
    try:
        while view.start_member(needs_end_marker=False):
            header = view.read(_BLOCK)
            size, kind = int(header[124:136].strip(b" \0"), 8), header[156]
            if kind in _EXTENSIONS:
                if b" size=" in view.read(size):
                    return
            elif (count := count + 1) > max_members:
                raise _too_many(max_members)
            elif kind in b"0\0":
                total_bytes += size
                if max_bytes is not None and total_bytes > max_bytes:
                    raise _too_large(max_bytes)
                view.is_in_header = False
                view.seek(_BLOCK + size)
            elif size:
                return
    except TooLarge:
        raise
    except (tarfile.ReadError, ValueError):
        return


def _too_many(max_members: int) -> TooLarge:
    return TooLarge(f"it has more than {max_members} entries")


def _too_large(max_bytes: int) -> TooLarge:
    return TooLarge(f"its files hold more than {max_bytes // 1024**2} MiB")


def _open(view: "_MemberView") -> tuple[tarfile.TarFile, tarfile.TarInfo]:
    try:
        archive = tarfile.TarFile(fileobj=view, encoding="utf-8")
        info = archive.next()
    except TooLarge:
        raise
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise tarfile.ReadError(f"a header is damaged: {error}") from None
    if info is None:
        raise tarfile.ReadError("a header is damaged")
    return archive, info


def _stored_bytes(info: tarfile.TarInfo) -> int:
    extents: list[tuple[int, int]] | None = info.sparse  # type: ignore[assignment]
    sizes = [info.size] if extents is None else [size for _, size in extents]
    if not all(0 <= size < 2**63 for size in (info.size, *sizes)):
        raise tarfile.ReadError("a header is damaged: a size is out of range")
    return sum(sizes)


class _MemberView(io.RawIOBase):
    """The source as a forward-only file that begins at the current member."""

    def __init__(self, source: Readable, max_members: int) -> None:
        self.start = 0
        self.is_in_header = False
        self._source = source
        self._position = 0
        self._peeked = b""
        self._header_bytes_left = MAX_HEADER_BYTES + max_members * _MEAN_HEADER_BYTES
        self._records_left = MAX_HEADER_BYTES + max_members * _MEAN_RECORDS

    def start_member(self, needs_end_marker: bool) -> bool:
        """Moves to the next member. Returns False at the archive's end."""
        self.start += self._position + len(self._take(-self._position % _BLOCK))
        self._position, block = 0, self._take(_BLOCK)
        if not block and not needs_end_marker:
            return False
        if len(block) < _BLOCK:
            raise tarfile.ReadError("it is damaged: it is cut off at a header")
        if not any(block):
            if any(self._take(_BLOCK)):
                raise tarfile.ReadError("a header is damaged: it is all zeros")
            return False
        self._peeked, self.is_in_header = block, True
        return True

    def read(self, size: int = -1, /) -> bytes:
        if size < 0:
            raise tarfile.ReadError("a size is out of range")
        if self.is_in_header and self._position + size > MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"it is too large, over {MAX_HEADER_BYTES} bytes")
        data = self._take(size)
        if len(data) < size:
            raise tarfile.ReadError("it is cut off")
        self._position += size
        if self.is_in_header:
            # Parsing time grows with the number of pax records, and each record ends in a newline.
            self._header_bytes_left -= size
            self._records_left -= data.count(b"\n")
            if self._header_bytes_left < 0 or self._records_left < 0:
                raise TooLarge("its headers together are too large")
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence != io.SEEK_SET or offset < self._position:
            raise tarfile.ReadError("a header is damaged: it points backwards")
        while self._position < offset:
            self.read(min(offset - self._position, _SKIP_BYTES))
        return offset

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def _take(self, size: int) -> bytes:
        """Reads `size` bytes, or fewer at the source's end."""
        parts, self._peeked = [self._peeked[:size]], self._peeked[size:]
        missing = size - len(parts[0])
        while missing and (data := self._source.read(missing)):
            parts.append(data)
            missing -= len(data)
        return b"".join(parts)
