"""The system calls that the standard library lacks. Their constants are the same on arm64."""

import ctypes
import errno
import os
import struct

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_NOATIME = 1024
MS_BIND = 4096
MS_MOVE = 8192
MS_REC = 16384
MS_SHARED = 1 << 20

# The start of a signalfd_siginfo: number, code and the sender's uid.
SIGNAL_INFO = struct.Struct("I4xi4xI108x")
SI_USER = 0

CLONE_NEWNS = 0x0002_0000
CLONE_NEWCGROUP = 0x0200_0000
CLONE_NEWUTS = 0x0400_0000
CLONE_NEWIPC = 0x0800_0000
CLONE_NEWUSER = 0x1000_0000
CLONE_NEWPID = 0x2000_0000
CLONE_NEWNET = 0x4000_0000

_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_FALLOC_FL_KEEP_SIZE = 1
_RB_POWER_OFF = 0x4321FEDC
_SIGSET_BYTES = 128
_OPENAT2, _AT_FDCWD, _RESOLVE_NO_XDEV = 437, -100, 1
_ON_ONE_MOUNT = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_NO_XDEV)
_MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _MOUNT_SETATTR = 429, 430, 431, 432, 442
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_CLOEXEC, _MOVE_MOUNT_F_EMPTY_PATH, _AT_EMPTY_PATH = 1, 4, 0x1000
_ATTR_RDONLY, _ATTR_NOATIME, _ATTR_IDMAP = 1, 0x10, 0x10_0000

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, subject: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), subject)
    return result


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = (source.encode(), target.encode(), kind.encode())
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()), target)


def detached_mount(device: bytes, kind: bytes, flags: list[bytes]) -> int:
    """A mount that is nowhere yet. Only such a one can have its ids mapped."""
    context = _syscall(_FSOPEN, kind, _CLOEXEC)
    try:
        _syscall(_FSCONFIG, context, _SET_STRING, b"source", device, 0)
        for flag in flags:
            _syscall(_FSCONFIG, context, _SET_FLAG, flag, 0, 0)
        _syscall(_FSCONFIG, context, _CREATE, 0, 0, 0)
        attributes = _ATTR_NOATIME | _ATTR_RDONLY * (b"ro" in flags)
        return _syscall(_FSMOUNT, context, _CLOEXEC, attributes)
    finally:
        os.close(context)


def map_ids(mount_fd: int, user_namespace_fd: int) -> None:
    attributes = struct.pack("QQQQ", _ATTR_IDMAP, 0, 0, user_namespace_fd)
    _syscall(_MOUNT_SETATTR, mount_fd, b"", _AT_EMPTY_PATH, attributes, len(attributes))


def attach_mount(mount_fd: int, target: bytes) -> None:
    _syscall(_MOVE_MOUNT, mount_fd, b"", _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH)


def _syscall(*arguments: int | bytes) -> int:
    words = (each if isinstance(each, bytes) else ctypes.c_long(each) for each in arguments)
    return _checked(_libc.syscall(*words), "syscall")


def unshare(namespaces: int) -> None:
    _checked(_libc.unshare(namespaces), "unshare")


def set_namespaces(pidfd: int, namespaces: int) -> None:
    _checked(_libc.setns(pidfd, namespaces), "setns")


def drop_capability(number: int) -> bool:
    """Takes it out of the bounding set. Returns whether the kernel has such a capability."""
    try:
        _prctl(_PR_CAPBSET_DROP, number)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def forbid_new_privileges() -> None:
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def _prctl(option: int, value: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "prctl")


def load_module(path: str) -> None:
    with open(path, "rb") as file:
        image = file.read()
    _checked(_libc.init_module(image, ctypes.c_ulong(len(image)), b""), path)


def is_on_root_disk(path: bytes) -> bool:
    """Whether the path exists there. It enters no other mount, where FUSE could make it wait."""
    fd = _libc.syscall(_OPENAT2, _AT_FDCWD, path, _ON_ONE_MOUNT, ctypes.c_size_t(24))
    if fd >= 0:
        os.close(fd)
    return bool(fd >= 0)


def signalfd(signals: tuple[int, ...]) -> int:
    mask = sum(1 << (number - 1) for number in signals).to_bytes(_SIGSET_BYTES, "little")
    return _checked(_libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK), "signalfd")


def inotify() -> int:
    return _checked(_libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK), "inotify")


def watch(inotify_fd: int, path: bytes, mask: int) -> int:
    return _checked(_libc.inotify_add_watch(inotify_fd, path, mask), "inotify")


def reserve(fd: int, size_bytes: int) -> None:
    """Allocates blocks for the first `size_bytes`, without changing the file's size or content."""
    span = ctypes.c_int64(0), ctypes.c_int64(size_bytes)
    _checked(_libc.fallocate(fd, _FALLOC_FL_KEEP_SIZE, *span), "fallocate")


def syncfs(fd: int) -> None:
    _checked(_libc.syncfs(fd), "syncfs")


def power_off() -> None:
    os.sync()
    _checked(_libc.reboot(_RB_POWER_OFF), "reboot")
