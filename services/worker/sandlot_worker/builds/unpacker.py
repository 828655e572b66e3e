"""Writes an image's layers into an ext4 file. The public functions run confined."""

import gzip
import io
import os
import re
import stat
import subprocess
import sys
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec

from sandlot_guest.protocol import HOST_ADDRESS
from sandlot_shared.runtime import tar
from sandlot_worker.builds.defaults import ImageConfig
from sandlot_worker.builds.ext4 import ROOT, DiskFull, Ext4, Ext4Error

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
_BLOCK_BYTES = 4096
_CHUNK_BYTES = 1024 * 1024
_MAX_JSON_BYTES = 1024 * 1024
_MAX_LAYERS = 256
_MAX_NAME_BYTES = 255
_MAX_SYMLINKS = 40
_LATEST_S = 2**33
_TOO_LARGE = "its layers are larger than the disk; give a larger disk_mib"
_NODES = {
    tarfile.FIFOTYPE: stat.S_IFIFO,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
}
# Docker too leaves out what Linux does not know, such as the attributes that macOS adds.
_XATTR = re.compile(
    r"SCHILY\.xattr\.((?:user|security|trusted(?!\.overlay\.))\..+"
    r"|system\.posix_acl_(?:access|default))"
)
_LOST_AND_FOUND = b"lost+found"
# A container's runtime puts these in place of the image's own.
_RUNTIME_FILES = {
    b"resolv.conf": f"nameserver {HOST_ADDRESS}\n".encode(),
    b"hostname": b"",
    b"hosts": (
        b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n"
        b"ff00::0\tip6-mcastprefix\nff02::1\tip6-allnodes\nff02::2\tip6-allrouters\n"
    ),
}


class _Blob(msgspec.Struct):
    digest: str


class _Manifest(msgspec.Struct):
    config: _Blob
    layers: list[_Blob]


class _Layer:
    """Applies one layer. It tells its own files from the lower layers', which whiteouts hide."""

    def __init__(self, disk: Ext4) -> None:
        self._disk = disk
        self._own: set[tuple[int, bytes]] = set()

    def add(self, member: tarfile.TarInfo, content: IO[bytes] | None) -> None:
        *parents, name = _parts(member.name)
        folder = self.folder(parents)
        if name == _OPAQUE:
            self._hide_lower(folder, self._disk.entries(folder))
        elif name.startswith(_WHITEOUT):
            self._hide_lower(folder, [name.removeprefix(_WHITEOUT)])
        elif name:
            self._own.add((folder, name))
            if member.islnk():
                self._link(folder, name, member.linkname)
            elif number := self._make(folder, name, member, content):
                self._describe(number, member)

    def folder(self, parts: list[bytes], *, as_own: bool = True) -> int:
        """Follows a path as the guest would, and makes the folders that it lacks."""
        disk, trail, ahead, followed = self._disk, [ROOT], parts[::-1], 0
        while ahead:
            if (name := ahead.pop()) in (b"", b".", b".."):
                trail = (trail[:-1] or trail) if name == b".." else trail
                continue
            number = disk.entries(trail[-1]).get(name) or disk.make_folder(trail[-1], _valid(name))
            if (kind := disk.kind(number)) == stat.S_IFDIR:
                if as_own:
                    self._own.add((trail[-1], name))
                trail.append(number)
            elif kind == stat.S_IFLNK and (followed := followed + 1) <= _MAX_SYMLINKS:
                target = disk.target_of(number)
                trail = [ROOT] if target.startswith(b"/") else trail
                ahead += target.split(b"/")[::-1]
            else:
                raise Ext4Error(f"{name!r} is not a folder")
        return trail[-1]

    def _hide_lower(self, folder: int, names: Iterable[bytes]) -> None:
        disk = self._disk
        for name in list(names):
            if (folder, name) not in self._own:
                disk.remove(folder, name)
            elif (number := disk.entries(folder).get(name)) and disk.kind(number) == stat.S_IFDIR:
                self._hide_lower(number, disk.entries(number))

    def _link(self, folder: int, name: bytes, target: str) -> None:
        disk, (*parents, target_name) = self._disk, _parts(target)
        if (place := (self.folder(parents, as_own=False), target_name)) == (folder, name):
            return
        disk.remove(folder, name)
        number = disk.entries(place[0]).get(target_name)
        if number is None or disk.kind(number) == stat.S_IFDIR:
            raise Ext4Error(f"it is a hard link to {target[:200]!a}, which is not a file")
        disk.link(folder, name, number)

    def _make(
        self, folder: int, name: bytes, member: tarfile.TarInfo, content: IO[bytes] | None
    ) -> int | None:
        disk = self._disk
        existing = disk.entries(folder).get(name)
        if existing and member.isdir() and disk.kind(existing) == stat.S_IFDIR:
            return existing
        disk.remove(folder, name)
        if member.isdir():
            return disk.make_folder(folder, name)
        if member.issym():
            if not 0 < len(target := _raw(member.linkname)) < _BLOCK_BYTES or b"\0" in target:
                raise Ext4Error("it is a symlink with no valid target")
            return disk.make_symlink(folder, name, target)
        if kind := _NODES.get(member.type):
            device = 0 if member.isfifo() else os.makedev(member.devmajor, member.devminor)
            return disk.make_node(folder, name, kind, device)
        if content is None:
            return None
        number = disk.make_node(folder, name, stat.S_IFREG)
        if member.size:
            disk.fill(number, iter(partial(content.read, _CHUNK_BYTES), b""))
        return number

    def _describe(self, number: int, member: tarfile.TarInfo) -> None:
        if not all(0 <= each < 2**32 - 1 for each in (member.uid, member.gid)):
            raise Ext4Error(f"its owner {member.uid}:{member.gid} is out of range")
        mode = 0o777 if member.issym() else member.mode & 0o7777
        self._disk.set_attributes(number, mode, member.uid, member.gid, _modified_ns(member))
        xattrs = {
            _raw(found[1]): _raw(value)
            for key, value in member.pax_headers.items()
            if (found := _XATTR.fullmatch(key))
        }
        if xattrs:
            self._disk.set_xattrs(number, xattrs)


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _parts(path: str) -> list[bytes]:
    """The last part is empty for the root."""
    return [*map(_valid, os.path.normpath(b"/" + _raw(path).lstrip(b"/")).split(b"/"))]


def _valid(name: bytes) -> bytes:
    if len(name) > _MAX_NAME_BYTES or b"\0" in name:
        raise Ext4Error(f"a name has a NUL, or more than {_MAX_NAME_BYTES} bytes")
    return name


def _modified_ns(member: tarfile.TarInfo) -> int:
    """As in Docker, a time that is out of range becomes 1970."""
    if not 0 < member.mtime < _LATEST_S:
        return 0
    # tarfile's own value is a float, which lacks the last digits.
    return int(Decimal(member.pax_headers.get("mtime", member.mtime)) * 10**9)


def _decompressed(layer: io.BufferedReader) -> Any:
    magic = layer.peek(4)[:4]
    if magic[:2] == b"\x1f\x8b":
        return gzip.GzipFile(fileobj=layer)
    return zstd.ZstdFile(layer) if magic == b"\x28\xb5\x2f\xfd" else layer


def _apply(disk: Ext4, file: io.BufferedReader, room_bytes: int) -> int:
    """Unpacks one layer, and returns the room that is left."""
    layer = _Layer(disk)
    # Some builders write no end marker, and Docker accepts that. skopeo has verified the layer's
    # digest, so a missing marker cannot mean that it was cut short.
    members = tar.members(
        _decompressed(file), max_members=room_bytes // _BLOCK_BYTES + 1, needs_end_marker=False
    )
    for member, content, _ in members:
        if (room_bytes := room_bytes - member.size - _BLOCK_BYTES) < 0:
            raise DiskFull
        try:
            layer.add(member, content)
        except DiskFull:
            raise
        except Ext4Error as error:
            raise Ext4Error(f"{member.name[:200]!a}: {error}") from None
    return room_bytes


def _add_runtime_files(disk: Ext4) -> None:
    if b"tmp" not in disk.entries(ROOT):
        disk.set_attributes(disk.make_folder(ROOT, b"tmp"), 0o1777)
    etc = _Layer(disk).folder([b"etc"])
    for name, content in _RUNTIME_FILES.items():
        disk.remove(etc, name)
        disk.fill(disk.make_node(etc, name, stat.S_IFREG), [content])
    disk.remove(etc, b"mtab")
    disk.make_symlink(etc, b"mtab", b"/proc/mounts")


def _run(*command: str, highest_good_status: int = 0) -> None:
    # The jail has no list of mounts, and a sparse disk needs no zeros in its tables of inodes.
    environ = {"EXT2FS_NO_MTAB_OK": "1", "RESIZE2FS_FORCE_LAZY_ITABLE_INIT": "1"}
    environ["PATH"] = "/usr/local/sbin:/usr/sbin:/sbin"
    done = subprocess.run(command, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if not 0 <= done.returncode <= highest_good_status:
        sys.exit(f"{command[0]} failed: {done.stdout.decode(errors='replace')}")


def _check(path: str) -> None:
    """Also frees the blocks of removed files, which would otherwise be in every snapshot."""
    _run("e2fsck", "-f", "-p", "-E", "discard", path, highest_good_status=1)


@contextmanager
def _opened(path: str) -> Iterator[Ext4]:
    try:
        yield (disk := Ext4(path))
        disk.close()
    except DiskFull:
        sys.exit(_TOO_LARGE)
    except Exception as error:
        sys.exit(f"a layer cannot be unpacked: {str(error) or repr(error)}")


def _apply_all(path: str, layers: Iterable[Path]) -> None:
    room_bytes = os.path.getsize(path)
    with _opened(path) as disk:
        for layer in layers:
            with layer.open("rb") as file:
                room_bytes = _apply(disk, file, room_bytes)
        _add_runtime_files(disk)
        if _LOST_AND_FOUND not in disk.entries(ROOT):
            disk.make_folder(ROOT, _LOST_AND_FOUND)
    _check(path)
    # Only e2fsck needs this folder. A container has none, and `find /` would stumble over it.
    with _opened(path) as disk:
        disk.remove(ROOT, _LOST_AND_FOUND)


def _read_json(path: Path) -> bytes:
    if path.stat().st_size > _MAX_JSON_BYTES:
        sys.exit("its manifest or its configuration is over 1 MiB")
    return path.read_bytes()


def _file(blobs: str, blob: _Blob) -> Path:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", blob.digest):
        sys.exit("it names a part by something else than its SHA-256")
    return Path(blobs, blob.digest.removeprefix("sha256:"))


def make_disk(blobs: str, architecture: str, path: str, mkfs: list[str]) -> None:
    """Makes a disk of the image that skopeo has copied to `blobs`, and prints its `Defaults`."""
    try:
        manifest = msgspec.json.decode(_read_json(Path(blobs, "manifest.json")), type=_Manifest)
        raw_config = _read_json(_file(blobs, manifest.config))
        config = msgspec.json.decode(raw_config, type=ImageConfig)
    except msgspec.DecodeError as error:
        sys.exit(f"that is not a container image: {error}")
    if config.architecture != architecture:
        sys.exit(f"it is for {config.architecture[:20]}, not {architecture}")
    if len(manifest.layers) > _MAX_LAYERS:
        sys.exit(f"it has more than {_MAX_LAYERS} layers")
    _run(*mkfs)
    _apply_all(path, [_file(blobs, each) for each in manifest.layers])
    defaults = msgspec.structs.replace(config.defaults(), image_config=raw_config)
    sys.stdout.buffer.write(msgspec.json.encode(defaults))


def make_empty_disk(path: str, mkfs: list[str]) -> None:
    _run(*mkfs)
    with _opened(path) as disk:
        disk.remove(ROOT, _LOST_AND_FOUND)


def add_layers(path: str, size_mib: int, layers: list[str]) -> None:
    """Grows an existing disk to the size, and applies the layers to it."""
    _check(path)
    if os.path.getsize(path) < size_mib * 1024**2:
        os.truncate(path, size_mib * 1024**2)
    _run("resize2fs", "-f", path)
    _apply_all(path, map(Path, layers))
