"""Lists the members of a build context's tar archive. `save` runs confined."""

import posixpath
import stat
import sys
import tarfile
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from sandlot_shared.runtime import tar

_MAX_NAMES_BYTES = 64 * 1024 * 1024
MAX_INDEX_BYTES = 2 * _MAX_NAMES_BYTES
_LATEST_S = 2**33

_Count = Annotated[int, Meta(ge=0, le=2**62)]


class Member(Struct, array_like=True, order=True):
    """These sort in the archive's order."""

    content_offset: _Count
    name: bytes
    mode: _Count
    """With the type's bits. A regular file with a target is a hard link."""
    size_bytes: _Count
    modified_s: Annotated[float, Meta(ge=0, le=_LATEST_S)]
    target: bytes


def read(archive: Path) -> list[Member]:
    """Raises `tarfile.ReadError`."""
    found, names_bytes = [], 0
    with archive.open("rb") as file:
        tar.precheck(file, max_members=tar.MAX_CONTEXT_MEMBERS)
        file.seek(0)
        for info, _, offset in tar.members(file, max_members=tar.MAX_CONTEXT_MEMBERS):
            name = normal(info.name)
            target = normal(info.linkname) if info.islnk() else _raw(info.linkname) * info.issym()
            if (names_bytes := names_bytes + len(name + target)) > _MAX_NAMES_BYTES:
                raise tar.TooLarge(f"its names take more than {_MAX_NAMES_BYTES // 1024**2} MiB")
            if info.sparse is not None:
                raise tarfile.ReadError(f"{info.name[:200]!a} is stored as a sparse file")
            if name and not info.isdev():
                kind = stat.S_IFDIR if info.isdir() else stat.S_IFREG
                mode = (stat.S_IFLNK if info.issym() else kind) | info.mode & 0o7777
                modified_s = min(info.mtime, _LATEST_S) if info.mtime > 0 else 0
                size_bytes = info.size * info.isreg()
                found.append(Member(offset, name, mode, size_bytes, modified_s, target))
    return found


def save(archive: str, index: str) -> None:
    try:
        Path(index).write_bytes(msgspec.msgpack.encode(read(Path(archive))))
    except tar.TooLarge as error:
        sys.exit(f"the context passes a limit: {error}")
    except tarfile.TarError as error:
        sys.exit(f"the context is not a tar archive: {error}")


def normal(path: str) -> bytes:
    """The path without a leading slash, and without the parts that would lead above its root."""
    return _raw(posixpath.normpath("/" + path.lstrip("/")).lstrip("/"))


def _raw(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
