"""A build context: the files uploaded for COPY, read in place from their tar archive.

All functions here are blocking.
"""

import hashlib
import os
import posixpath
import re
import stat
import tarfile
from bisect import bisect_left
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol import calls
from sandlot_shared.runtime import tar
from sandlot_worker.builds.plan import Copy

_CHUNK_BYTES = 1024 * 1024
_MAX_NAMES_BYTES = 64 * 1024 * 1024
# The limit on names that one COPY compares with its sources. A source without a wildcard is
# compared only with its own files.
_MAX_COMPARISONS = 25 * tar.MAX_CONTEXT_MEMBERS


class Stored(NamedTuple):
    """A member of the archive. These sort in the archive's order."""

    content_offset: int
    info: tarfile.TarInfo


Chosen = list[tuple[str, Stored]]


class Context:
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._members: dict[str, Stored] = {}
        try:
            self._index()
        except BaseException:
            self.close()
            raise
        self._names = sorted(self._members)

    def close(self) -> None:
        self._file.close()

    def _index(self) -> None:
        tar.precheck(self._file, max_members=tar.MAX_CONTEXT_MEMBERS)
        self._file.seek(0)
        names_bytes = 0
        for info, _, offset in tar.members(self._file, max_members=tar.MAX_CONTEXT_MEMBERS):
            # These can be large, and nothing reads them.
            info.pax_headers, info.uname, info.gname = {}, "", ""
            names_bytes += len(info.name + info.linkname)
            if names_bytes > _MAX_NAMES_BYTES:
                raise tar.TooLarge(f"its names take more than {_MAX_NAMES_BYTES // 1024**2} MiB")
            if info.sparse is not None:
                raise tarfile.ReadError(f"{info.name[:200]!a} is stored as a sparse file")
            if (name := _normal(info.name)) and not info.isdev():
                self._members[name] = Stored(offset, info)

    def _candidates(self, pattern: str) -> list[str]:
        """The names that start with the pattern's literal prefix, in the archive's order."""
        prefix = re.split(r"[*?\[]", pattern)[0]
        first = bisect_left(self._names, prefix)
        end = bisect_left(self._names, True, first, key=lambda name: not name.startswith(prefix))
        return sorted(self._names[first:end], key=self._members.__getitem__)

    def chosen(self, copy: Copy, into_folder: bool) -> Chosen:
        """The members to copy, each with its path in the guest. A folder means its contents."""
        found: Chosen = []
        matches: set[tuple[str, ...]] = set()
        compared = 0
        for source in copy.sources:
            patterns, count = [part for part in _normal(source).split("/") if part], len(matches)
            candidates = self._candidates(_normal(source))
            compared += len(candidates)
            if compared > _MAX_COMPARISONS or len(found) > tar.MAX_CONTEXT_MEMBERS:
                raise Failed(Cause.BUILD_FAILED, "its sources match too many files; use fewer")
            for name in candidates:
                parts, member = name.split("/"), self._members[name]
                if len(parts) >= len(patterns) and all(map(fnmatchcase, parts, patterns)):
                    matches.add((source, *parts[: len(patterns)]))
                    if below := parts[len(patterns) :]:
                        found.append((posixpath.join(copy.destination, *below), member))
                    elif into_folder and not member.info.isdir():
                        found.append((posixpath.join(copy.destination, parts[-1]), member))
                    else:
                        found.append((copy.destination, member))
            if patterns and len(matches) == count and not set(source) & set("*?["):
                raise Failed(Cause.BUILD_FAILED, f"the context has no {source}")
        if len(matches) > 1 and not into_folder:
            raise Failed(Cause.BUILD_FAILED, "with several sources, the destination ends in a /")
        return found

    def digest(self, copy: Copy) -> str:
        """Hashes what a COPY copies, without times, so that a fresh checkout hits the cache."""
        digest = hashlib.sha256()
        for piece in self.pieces(self.chosen(copy, into_folder=True), copy.mode, (0, 0)):
            if isinstance(piece, calls.Entry):
                piece = repr((piece.name, piece.mode, piece.size_bytes, piece.target)).encode()
            digest.update(piece)
        return digest.hexdigest()

    def pieces(
        self, chosen: Chosen, mode: int | None, owner: tuple[int, int]
    ) -> Iterator[bytes | calls.Entry]:
        for path, (offset, member) in chosen:
            if member.islnk() and (original := self._members.get(_normal(member.linkname))):
                offset, member = original
            kind = (
                stat.S_IFDIR if member.isdir() else stat.S_IFLNK if member.issym() else stat.S_IFREG
            )
            size_bytes = member.size * member.isreg()
            bits = kind | (member.mode & 0o7777 if mode is None else mode)
            target = _raw(member.linkname) * member.issym()
            modified_s = min(max(member.mtime, 0), 2**33)
            yield calls.Entry(_raw(_normal(path)), bits, size_bytes, modified_s, target, *owner)
            for done in range(0, size_bytes, _CHUNK_BYTES):
                size = min(_CHUNK_BYTES, size_bytes - done)
                yield os.pread(self._file.fileno(), size, offset + done)


def _normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/")).lstrip("/")


def _raw(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
