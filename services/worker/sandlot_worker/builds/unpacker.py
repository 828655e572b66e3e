"""A script that unpacks an image's layers into a folder.

It first changes its root to that folder, so no name or link in a layer can reach outside it. It
runs no program of the image. Its arguments are the folder, the size limit in bytes, the guest's
resolver, and the layers in order.
"""

import gzip
import io
import os
import resource
import shutil
import sys
import tarfile
from contextlib import suppress
from typing import IO, Any

from sandlot_shared.runtime import tar

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_BLOCK_BYTES = 4096
_MEMORY_BYTES = 2 * 1024**3


def _decompressed(layer: io.BufferedReader) -> Any:
    magic = layer.peek(4)[:4]
    if magic[:2] == b"\x1f\x8b":
        return gzip.GzipFile(fileobj=layer)
    return zstd.ZstdFile(layer) if magic == b"\x28\xb5\x2f\xfd" else layer


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)


def _hide_lower(folder: str, own: set[str]) -> None:
    """Applies an opaque whiteout: removes all in the folder that came from lower layers."""
    for entry in list(os.scandir(folder)):
        if entry.path not in own:
            _remove(entry.path)
        elif entry.is_dir(follow_symlinks=False):
            _hide_lower(entry.path, own)


def _extract(member: tarfile.TarInfo, content: IO[bytes] | None, path: str) -> None:
    if not (member.isdir() and os.path.isdir(path) and not os.path.islink(path)):
        _remove(path)
    if member.islnk():
        os.link(os.path.join("/", member.linkname), path, follow_symlinks=False)
        return
    if member.isdir():
        os.makedirs(path, exist_ok=True)
    elif member.issym():
        os.symlink(member.linkname, path)
    elif content:
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file)
    else:
        return
    os.lchown(path, member.uid, member.gid)
    if not member.issym():
        os.chmod(path, member.mode & 0o7777)
    with suppress(OverflowError):
        os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def _apply(layer: io.BufferedReader, room_bytes: int) -> int:
    """Unpacks one layer, and returns the room that is left."""
    own: set[str] = set()
    # Some builders write no end marker, and Docker accepts that. skopeo has verified the layer's
    # digest, so a missing marker cannot mean that it was cut short.
    members = tar.members(
        _decompressed(layer), max_members=room_bytes // _BLOCK_BYTES + 1, needs_end_marker=False
    )
    for member, content, _ in members:
        room_bytes -= member.size + _BLOCK_BYTES
        if room_bytes < 0:
            sys.exit("the image's layers are larger than the disk; give a larger disk_mib")
        folder, name = os.path.split(path := os.path.normpath("/" + member.name.lstrip("/")))
        os.makedirs(folder, exist_ok=True)
        if name == _OPAQUE:
            _hide_lower(folder, own)
        elif name.startswith(_WHITEOUT):
            _remove(os.path.join(folder, name.removeprefix(_WHITEOUT)))
        elif name:
            _extract(member, content, path)
        while path not in own:
            own.add(path)
            path = os.path.dirname(path)
    return room_bytes


def _add_runtime_files(resolver: str) -> None:
    """Adds the files that a container runtime would provide."""
    os.makedirs("/etc", exist_ok=True)
    if not os.path.lexists("/tmp"):
        os.mkdir("/tmp")
        os.chmod("/tmp", 0o1777)
    for name, text in (
        ("resolv.conf", f"nameserver {resolver}\n"),
        ("hosts", "127.0.0.1\tlocalhost\n"),
    ):
        _remove(f"/etc/{name}")
        with open(f"/etc/{name}", "xb") as file:
            file.write(text.encode())


def main(folder: str, room_bytes: str, resolver: str, *paths: str) -> None:
    layers = [open(path, "rb") for path in paths]  # noqa: SIM115
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    os.umask(0o022)
    # Disable imports. After the chroot, a lazy import would load the image's code.
    sys.path.clear()
    sys.meta_path.clear()
    os.chroot(folder)
    os.chdir("/")
    left = int(room_bytes)
    try:
        for layer in layers:
            left = _apply(layer, left)
        _add_runtime_files(resolver)
    except Exception as error:
        sys.exit(f"a layer cannot be unpacked: {error!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
