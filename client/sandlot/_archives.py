"""Packs a local folder into a tar archive, and unpacks one from a sandbox. All of it blocks."""

import os
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from sandlot._local_files import LocalPath
from sandlot.errors import ProtocolError
from sandlot_shared.runtime import tar

_MAX_MEMBERS = 10_000_000
_FOLDER_ITSELF = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def pack(folder: LocalPath, target: IO[bytes]) -> None:
    """Symlinks stay symlinks. Sockets, pipes and devices are left out."""

    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if member.isdev() else member

    with tarfile.open(fileobj=target, mode="w", encoding="utf-8") as archive:
        for name in sorted(os.listdir(folder)):
            archive.add(os.path.join(folder, name), name, filter=plain)


def unpack(source: IO[bytes], folder: LocalPath) -> None:
    """The sandbox is not trusted. No symlink is followed, so nothing is written outside `folder`.

    tarfile's own filters refuse a harmless link to an absolute path, and old Pythons lack them.
    """
    os.makedirs(folder, exist_ok=True)
    root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        folders = []
        for member, content, _ in tar.members(source, max_members=_MAX_MEMBERS):
            _unpack_one(member, content, root)
            if member.isdir():
                folders.append(member)
        # Folders come last, since filling one needs write access and changes its time.
        for member in reversed(folders):
            with _opened(root, _parts(member)) as made:
                _set_mode_and_time(made, member)
    except tarfile.TarError as error:
        raise ProtocolError(f"the sandbox's archive cannot be read: {error}") from error
    except OSError as error:
        name = os.path.join(folder, error.filename or "")
        raise OSError(error.errno, error.strerror, name) from None
    finally:
        os.close(root)


def _unpack_one(member: tarfile.TarInfo, content: IO[bytes] | None, root: int) -> None:
    *parents, name = parts = _parts(member)
    draft = f".sandlot-{os.urandom(8).hex()}.part"
    try:
        with _opened(root, parts if member.isdir() else parents) as parent:
            try:
                if member.issym():
                    os.symlink(member.linkname, draft, dir_fd=parent)
                elif content:
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    with open(os.open(draft, flags, 0o600, dir_fd=parent), "wb") as file:
                        shutil.copyfileobj(content, file)
                        file.flush()
                        _set_mode_and_time(file.fileno(), member)
                else:
                    return
                os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=parent)
    except OSError as error:
        error.filename = member.name
        raise


def _parts(member: tarfile.TarInfo) -> list[str]:
    parts = member.name.split("/")
    if {"", ".", ".."} & set(parts) or "\0" in member.name + member.linkname:
        raise ProtocolError(f"the sandbox's archive holds the name {member.name!a}")
    return parts


@contextmanager
def _opened(root: int, parts: list[str]) -> Iterator[int]:
    """Opens a folder below `root` without following symlinks, and creates any that is missing."""
    folder = os.dup(root)
    try:
        for part in parts:
            with suppress(FileExistsError):
                os.mkdir(part, dir_fd=folder)
            parent, folder = folder, os.open(part, _FOLDER_ITSELF, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


def _set_mode_and_time(fd: int, member: tarfile.TarInfo) -> None:
    """Drops setuid and setgid, or the file would run as whoever downloaded it."""
    os.chmod(fd, member.mode & 0o777)
    with suppress(OverflowError):
        os.utime(fd, (member.mtime, member.mtime))
