"""The files that were uploaded for a Dockerfile. They stay in their archive. All of it blocks."""

import hashlib
import posixpath
import stat
import tarfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from sandlot_shared import calls
from sandlot_shared.errors import Cause, Failed
from sandlot_worker.builds.plan import Copy

MAX_MEMBERS = 200_000

_CHUNK_BYTES = 1024 * 1024
_MAX_HEADER_BYTES = 64 * 1024
_MAX_NAMES_BYTES = 64 * 1024 * 1024
_EXTENDED = (
    tarfile.SOLARIS_XHDTYPE,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)

Chosen = list[tuple[str, tarfile.TarInfo]]


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_Member":
        try:
            member = super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            # tarfile would take it for the archive's end, and leave out the files after it.
            if any(buf):
                raise tarfile.ReadError("a member's header is damaged") from error
            raise
        # tarfile reads an extended header into memory, however large it claims to be.
        if member.size < 0 or (member.type in _EXTENDED and member.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError("a member's header is too large")
        return member


class Context:
    def __init__(self, path: Path) -> None:
        self._archive = tarfile.open(path, "r:", tarinfo=_Member, encoding="utf-8")  # noqa: SIM115
        self._members: dict[str, tarfile.TarInfo] = {}
        names_bytes = 0
        try:
            for number, member in enumerate(self._archive):
                # tarfile would keep these, and copy the archive's into each later member.
                member.pax_headers, self._archive.pax_headers = {}, {}
                member.uname = member.gname = ""
                names_bytes += len(member.name + member.linkname)
                if names_bytes > _MAX_NAMES_BYTES:
                    raise tarfile.ReadError("its names are too long")
                if member.issparse():
                    raise tarfile.ReadError(f"{member.name[:200]!a} is stored as a sparse file")
                if number == MAX_MEMBERS:
                    raise tarfile.ReadError(f"it has more than {MAX_MEMBERS} files")
                if (name := _normal(member.name)) and not member.isdev():
                    self._members[name] = member
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._archive.close()

    def chosen(self, copy: Copy, into_folder: bool) -> Chosen:
        """Each member to copy, with its path in the guest. Of a folder, that is what it holds."""
        found: Chosen = []
        matches: set[tuple[str, ...]] = set()
        for source in copy.sources:
            patterns, count = [part for part in _normal(source).split("/") if part], len(matches)
            for name, member in self._members.items():
                parts = name.split("/")
                if len(parts) >= len(patterns) and all(map(fnmatchcase, parts, patterns)):
                    matches.add((source, *parts[: len(patterns)]))
                    if below := parts[len(patterns) :]:
                        found.append((posixpath.join(copy.destination, *below), member))
                    elif into_folder and not member.isdir():
                        found.append((posixpath.join(copy.destination, parts[-1]), member))
                    else:
                        found.append((copy.destination, member))
            if patterns and len(matches) == count and not set(source) & set("*?["):
                raise Failed(Cause.BUILD_FAILED, f"the context has no {source}")
        if len(matches) > 1 and not into_folder:
            raise Failed(Cause.BUILD_FAILED, "with several sources, the destination ends in a /")
        return found

    def digest(self, copy: Copy) -> str:
        """Times are left out, so that a fresh checkout hits the cache."""
        digest = hashlib.sha256()
        for piece in self.pieces(self.chosen(copy, into_folder=True), copy.mode, (0, 0)):
            if isinstance(piece, calls.Entry):
                piece = repr((piece.name, piece.mode, piece.size_bytes, piece.target)).encode()
            digest.update(piece)
        return digest.hexdigest()

    def pieces(
        self, chosen: Chosen, mode: int | None, owner: tuple[int, int]
    ) -> Iterator[bytes | calls.Entry]:
        for path, member in chosen:
            if member.islnk() and (original := self._members.get(_normal(member.linkname))):
                member = original
            kind = (
                stat.S_IFDIR if member.isdir() else stat.S_IFLNK if member.issym() else stat.S_IFREG
            )
            size_bytes = member.size * member.isreg()
            bits = kind | (member.mode & 0o7777 if mode is None else mode)
            target = _raw(member.linkname) * member.issym()
            modified_s = min(max(member.mtime, 0), 2**33)
            yield calls.Entry(_raw(_normal(path)), bits, size_bytes, modified_s, target, *owner)
            if size_bytes and (content := self._archive.extractfile(member)):
                while data := content.read(_CHUNK_BYTES):
                    yield data


def _normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/")).lstrip("/")


def _raw(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
