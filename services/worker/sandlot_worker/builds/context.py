"""A build context: the files uploaded for COPY, read in place from their tar archive.

A confined process parses the archive, and the worker only copies the ranges that it names.
"""

import hashlib
import os
import posixpath
import re
import stat
from bisect import bisect_left
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol import calls
from sandlot_shared.runtime import tar
from sandlot_worker.builds import context_index
from sandlot_worker.builds.confinement import Call, ConfinedFailure, run_confined
from sandlot_worker.builds.context_index import Member, normal
from sandlot_worker.builds.job import BuildJob
from sandlot_worker.builds.plan import Copy
from sandlot_worker.microvm.host.blocking import in_thread

_CHUNK_BYTES = 1024 * 1024
# The limit on names that one COPY compares with its sources. A source without a wildcard is
# compared only with its own files.
_MAX_COMPARISONS = 25 * tar.MAX_CONTEXT_MEMBERS

Chosen = list[tuple[str, Member]]


async def open_context(job: BuildJob, archive: Path) -> "Context":
    """The context stays open until the build ends."""
    (index := job.scratch / "context-index").touch()
    function = f"{context_index.__name__}:save"
    call = Call(function, ("/context", "/index"), {"/context": archive}, {"/index": index})
    try:
        await run_confined(call, job.scratch, job.services.host.space.require_space)
    except ConfinedFailure as failure:
        raise Failed(Cause.BUILD_FAILED, str(failure)[-1000:]) from None

    def load() -> Context:
        with index.open("rb") as file:
            listed = file.read(context_index.MAX_INDEX_BYTES)
        return Context(archive, msgspec.msgpack.decode(listed, type=list[Member]))

    job.cleanup.callback((context := await in_thread(load)).close)
    return context


class Context:
    """All its methods are blocking."""

    def __init__(self, archive: Path, members: list[Member]) -> None:
        self._members = {_text(each.name): each for each in members}
        self._names = sorted(self._members)
        self._file = archive.open("rb")

    def close(self) -> None:
        self._file.close()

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
            pattern, count = _text(normal(source)), len(matches)
            patterns = [part for part in pattern.split("/") if part]
            candidates = self._candidates(pattern)
            compared += len(candidates)
            if compared > _MAX_COMPARISONS or len(found) > tar.MAX_CONTEXT_MEMBERS:
                raise Failed(Cause.BUILD_FAILED, "its sources match too many files; use fewer")
            for name in candidates:
                parts, member = name.split("/"), self._members[name]
                if len(parts) >= len(patterns) and all(map(fnmatchcase, parts, patterns)):
                    matches.add((source, *parts[: len(patterns)]))
                    if below := parts[len(patterns) :]:
                        found.append((posixpath.join(copy.destination, *below), member))
                    elif into_folder and not stat.S_ISDIR(member.mode):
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
        for path, member in chosen:
            if stat.S_ISREG(member.mode) and member.target:
                member = self._members.get(_text(member.target), member)
            bits = member.mode if mode is None else stat.S_IFMT(member.mode) | mode
            size_bytes, target = member.size_bytes, member.target * stat.S_ISLNK(bits)
            yield calls.Entry(normal(path), bits, size_bytes, member.modified_s, target, *owner)
            for done in range(0, size_bytes, _CHUNK_BYTES):
                size = min(_CHUNK_BYTES, size_bytes - done)
                yield os.pread(self._file.fileno(), size, member.content_offset + done)


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
