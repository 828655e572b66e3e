"""Mounts volumes, flushes them, and grows file systems."""

import errno
import fcntl
import os
import signal
import struct
import time
from functools import partial

from sandlot_guest import errors, linux, protocol
from sandlot_guest.accounts import Account, Accounts
from sandlot_guest.connection import DONE_FRAME, Connection
from sandlot_guest.errors import RequestError, error_for, printable
from sandlot_guest.files.durability import Commit

ROOT_DISK = "/dev/vda"

_EXT4_IOC_RESIZE_FS, _EXT4_IOC_CHECKPOINT = 0x40086610, 0x4004662B
_BLOCK_COUNT_AT = 1024 + 4
_SIZE_TIMEOUT_S = 20
_LAST_ID = 2**32 - 2
# A volume may cover nothing at or in the first, and nothing at the second.
_SYSTEM_TREES = b"/proc /sys /dev /etc/sandlot /run/sandlot /lib/modules /usr/lib/modules".split()
_SYSTEM_FOLDERS = b"/ /bin /etc /lib /lib64 /run /sbin /usr /var".split()
_SYSTEM_FOLDERS += b"/usr/bin /usr/lib /usr/lib64 /usr/sbin".split()


class Volumes:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        # By the number of the spare drive. An open root also keeps `umount` from taking it away.
        self._paths: dict[int, bytes] = {}
        self.roots: dict[int, int] = {}

    def mount(self, connection: Connection, fields: list[bytes]) -> None:
        number, size_bytes, path, read_only = int(fields[0]), int(fields[1]), fields[2], fields[3]
        if number not in self.roots:
            device, target = f"/dev/vd{chr(ord('b') + number)}", os.path.realpath(path)
            self._check_target(path, target)
            try:
                _make_folders(target)
                _await_size(device, size_bytes)
                _mount(device, size_bytes, target, bool(read_only), self._accounts.find(b""))
                self.roots[number] = os.open(target, os.O_RDONLY | os.O_DIRECTORY)
            except OSError as error:
                raise error_for(error, path) from None
            self._paths[number] = target
        connection.send(DONE_FRAME)

    def flush(self, connection: Connection, fields: list[bytes]) -> None:
        number = int(fields[0])
        root = self.roots[number]
        Commit(connection, partial(_flush, root), self._paths[number], DONE_FRAME, root)

    def _check_target(self, path: bytes, target: bytes) -> None:
        why = ""
        if target in _SYSTEM_FOLDERS or any(_is_within(target, each) for each in _SYSTEM_TREES):
            why = "belongs to the system"
        elif os.path.exists(target) and not os.path.isdir(target):
            why = "is not a folder"
        for other in self._paths.values():
            if _is_within(target, other) or _is_within(other, target):
                why = f"overlaps the volume at {printable(other)}"
        if why:
            leads = "" if path == target else f" leads to {printable(target)}, which"
            raise RequestError(errors.INVALID_REQUEST, f"{printable(path)}{leads} {why}")


def grow_root(connection: Connection, fields: list[bytes]) -> None:
    size_bytes = int(fields[0])

    def work() -> None:
        _await_size(ROOT_DISK, size_bytes)
        linux.mount("", "/", flags=linux.MS_REMOUNT | linux.MS_NOATIME, options="init_itable")
        grow_filesystem("/", size_bytes)

    Commit(connection, work, b"the disk", DONE_FRAME)


def grow_filesystem(folder: str, size_bytes: int) -> None:
    """Grows the file system that is mounted there, which must not have `noinit_itable` yet.

    That option stops a kernel thread from zeroing the new inode tables, which a sparse disk does
    not need. It is set after the resize, because otherwise the resize would zero them itself.
    """
    root = os.open(folder, os.O_RDONLY)
    try:
        if size_bytes <= protocol.MAX_ROOT_DISK_BYTES:
            blocks = size_bytes // os.statvfs(root).f_bsize
            fcntl.ioctl(root, _EXT4_IOC_RESIZE_FS, struct.pack("Q", blocks))
    finally:
        os.close(root)
        linux.mount("", folder, flags=linux.MS_REMOUNT | linux.MS_NOATIME, options="noinit_itable")


def device_size(device: str) -> int:
    fd = os.open(device, os.O_RDONLY)
    try:
        return os.lseek(fd, 0, os.SEEK_END)
    finally:
        os.close(fd)


def _is_within(path: bytes, folder: bytes) -> bool:
    return (path + b"/").startswith(folder + b"/")


def _make_folders(path: bytes) -> None:
    """Each gets its parent's owner, so that a volume at ~/.cache/pip leaves ~/.cache usable."""
    if not os.path.exists(path):
        _make_folders(parent := os.path.dirname(path))
        os.mkdir(path)
        status = os.stat(parent)
        os.chown(path, status.st_uid, status.st_gid)


def _await_size(device: str, size_bytes: int) -> None:
    """The VMM has raised an interrupt, and a kernel thread then reads the new size."""
    deadline = time.monotonic() + _SIZE_TIMEOUT_S
    while device_size(device) < size_bytes:
        if time.monotonic() > deadline:
            raise OSError(errno.ETIMEDOUT, "")
        time.sleep(0.001)


def _mount(device: str, size_bytes: int, target: bytes, read_only: bool, user: Account) -> None:
    grows = not read_only and _filesystem_size(device) < size_bytes
    options = [b"ro"] if read_only else [] if grows else [b"noinit_itable"]
    mount = linux.detached_mount(device.encode(), b"ext4", options)
    try:
        if (user.uid, user.gid) != (protocol.VOLUME_OWNER,) * 2:
            namespace = _namespace_that_swaps(user)
            try:
                linux.map_ids(mount, namespace)
            finally:
                os.close(namespace)
        linux.attach_mount(mount, target)
        if grows:
            grow_filesystem(f"/proc/self/fd/{mount}", size_bytes)
    finally:
        os.close(mount)


def _filesystem_size(device: str) -> int:
    fd = os.open(device, os.O_RDONLY)
    try:
        return int.from_bytes(os.pread(fd, 4, _BLOCK_COUNT_AT), "little") * protocol.VOLUME_BLOCK
    finally:
        os.close(fd)


def _namespace_that_swaps(user: Account) -> int:
    """A user namespace in which the user and the volumes' owner have each other's ids.

    Through a mount with this mapping, the default user of each template owns the same files.
    """
    if (pid := os.fork()) == 0:
        try:
            linux.unshare(linux.CLONE_NEWUSER)
            os.kill(os.getpid(), signal.SIGSTOP)
        finally:
            os._exit(0)
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    try:
        for name, own in (("uid_map", user.uid), ("gid_map", user.gid)):
            with open(f"/proc/{pid}/{name}", "wb", buffering=0) as file:
                file.write(_swapping_map(own))
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _swapping_map(own: int) -> bytes:
    low, high = sorted((own, protocol.VOLUME_OWNER))
    lines = {(0, 0, low), (low, high, 1), (high, low, 1)}
    lines |= {(low + 1, low + 1, high - low - 1), (high + 1, high + 1, _LAST_ID - high)}
    return b"".join(b"%d %d %d\n" % line for line in lines if line[2] > 0)


def _flush(root: int) -> None:
    linux.syncfs(root)
    # With an empty journal, whoever mounts this version has nothing to replay.
    fcntl.ioctl(root, _EXT4_IOC_CHECKPOINT, struct.pack("I", 0))
