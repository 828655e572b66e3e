"""Boots from the initramfs to a usable system on the root disk, without running its programs."""

import fcntl
import os
import resource
import socket
import stat
import struct
import sys
from contextlib import suppress

from sandlot_guest import disks, linux, protocol, trust
from sandlot_guest.linux import MS_NODEV, MS_NOEXEC, MS_NOSUID

INTERFACE = b"eth0"

_NEW_ROOT = "/sysroot"
_PUBLIC_ROOTS = "/usr/share/public-roots.pem"
_MODULES = f"/lib/modules/{os.uname().release}"
_MOUNTS = (
    ("proc", "/proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, ""),
    ("sysfs", "/sys", MS_NOSUID | MS_NODEV | MS_NOEXEC, ""),
    # Without favordynmods, each move between cgroups waits out an RCU grace period.
    ("cgroup2", "/sys/fs/cgroup", MS_NOSUID | MS_NODEV | MS_NOEXEC, "favordynmods"),
    ("devtmpfs", "/dev", MS_NOSUID, "mode=755"),
    ("devpts", "/dev/pts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"),
    ("tmpfs", "/dev/shm", MS_NOSUID | MS_NODEV, "mode=1777,size=30%"),
    ("mqueue", "/dev/mqueue", MS_NOSUID | MS_NODEV | MS_NOEXEC, ""),
)
# Opening one of these loads its module. Each has a mode, a group and a minor number.
_MISC_DEVICES = {
    "/dev/fuse": (0o666, 0, 229),
    "/dev/net/tun": (0o666, 0, 200),
    "/dev/loop-control": (0o660, 6, 237),
}
_MISC_MAJOR = 10
_SYSCTLS = {
    # As in Docker, every user may bind any port, and ping.
    "net/ipv4/ip_unprivileged_port_start": b"0",
    "net/ipv4/ping_group_range": b"0 2147483647",
    # The kernel derives these from the memory, which leaves a small guest too few for a file
    # watcher or a busy server.
    "fs/file-max": b"%d" % (2**63 - 1),
    "fs/inotify/max_user_watches": b"1048576",
    # The link carries IPv4 alone, and an idle guest should not solicit routers.
    f"net/ipv6/conf/{INTERFACE.decode()}/disable_ipv6": b"1",
}
_DEVICE_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
_PID_FILES = (".pid", ".lock")
_OPEN_FILES = (65536, 1048576)

_SIOCADDRT, _SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x890B, 0x8914, 0x8916, 0x891C
_IFF_UP = 1
_RTF_UP_VIA_GATEWAY = 3


def boot() -> None:
    # Every Python module is imported by now. Clear the path so none can come from the user's disk.
    sys.path.clear()
    for name in sorted(os.listdir("/modules")):
        linux.load_module(f"/modules/{name}")
    _leave_initramfs_to_kernel()
    _mount_root()
    modules = os.open(_MODULES, os.O_PATH)
    with open(_PUBLIC_ROOTS, "rb") as file:
        public_roots = file.read()
    _switch_root()
    for kind, target, flags, options in _MOUNTS:
        os.makedirs(target, exist_ok=True)
        linux.mount(kind, target, kind, flags, options)
    _share_modules(modules)
    # Container runtimes expect what systemd sets up: mounts that propagate.
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_SHARED)
    _make_devices()
    _clear_stale_state()
    trust.provide_bundle(public_roots)
    with suppress(OSError):
        os.symlink("/proc/mounts", "/etc/mtab")
    for name, value in _SYSCTLS.items():
        with open(f"/proc/sys/{name}", "wb") as setting:
            setting.write(value)
    _configure_network()
    resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    # The agent must answer while commands take all the CPU, so it gets the top priority, which they
    # do not inherit. SCHED_BATCH keeps it from preempting a command after each small write.
    os.sched_setscheduler(0, os.SCHED_BATCH | os.SCHED_RESET_ON_FORK, os.sched_param(0))
    os.setpriority(os.PRIO_PROCESS, 0, -20)


def _leave_initramfs_to_kernel() -> None:
    """Gives the agent a mount namespace, so that the kernel's threads keep their root.

    The kernel then loads modules with the initramfs's modprobe, whatever the root disk holds.
    """
    # The link is made only now, because a booting kernel asks in vain for several modules.
    os.symlink("busybox", "/sbin/modprobe")
    os.mkdir("/proc")
    linux.mount("proc", "/proc", "proc")
    linux.unshare(linux.CLONE_NEWNS)


def _mount_root() -> None:
    os.makedirs("/dev", exist_ok=True)
    os.mkdir(_NEW_ROOT)
    linux.mount("devtmpfs", "/dev", "devtmpfs")
    linux.mount(disks.ROOT_DISK, _NEW_ROOT, "ext4", linux.MS_NOATIME)
    disks.grow_filesystem(_NEW_ROOT, disks.device_size(disks.ROOT_DISK))


def _switch_root() -> None:
    # Deleting the initramfs's files frees their memory. The files that the agent has mapped stay in
    # memory for good, so it never waits for the disk.
    for top in ("/usr", "/modules"):
        for folder, _, names in os.walk(top):
            for name in names:
                os.unlink(f"{folder}/{name}")
    os.chdir(_NEW_ROOT)
    linux.mount(".", "/", flags=linux.MS_MOVE)
    os.chroot(".")
    os.chdir("/")


def _share_modules(folder: int) -> None:
    """Shows the initramfs's modules to the image's own modprobe."""
    # The disk may be full. Modules still load on demand then.
    with suppress(OSError):
        os.makedirs(_MODULES, exist_ok=True)
        linux.mount(f"/proc/self/fd/{folder}", _MODULES, flags=linux.MS_BIND)
        linux.mount("", _MODULES, flags=linux.MS_BIND | linux.MS_REMOUNT | linux.MS_RDONLY)
    os.close(folder)


def _make_devices() -> None:
    for name, suffix in _DEVICE_LINKS.items():
        os.symlink(f"/proc/self/fd{suffix}", f"/dev/{name}")
    os.symlink("/proc/kcore", "/dev/core")
    os.mkdir("/dev/net")
    for path, (mode, gid, minor) in _MISC_DEVICES.items():
        os.mknod(path, stat.S_IFCHR, os.makedev(_MISC_MAJOR, minor))
        os.chown(path, 0, gid)
        os.chmod(path, mode)


def _clear_stale_state() -> None:
    """Removes the sockets, pid files and locks in /run, whose processes ended with the last boot.

    Pids repeat from boot to boot, so a daemon would often find its old one alive and not start.
    """
    for folder, _, names in os.walk("/run"):
        for name in names:
            path = f"{folder}/{name}"
            with suppress(OSError):
                status = os.lstat(path)
                names_a_process = stat.S_ISREG(status.st_mode) and name.endswith(_PID_FILES)
                if stat.S_ISSOCK(status.st_mode):
                    os.unlink(path)
                elif names_a_process and status.st_size:
                    # An image makes such a file for a user who could not create it again.
                    if status.st_uid in (0, os.stat(folder).st_uid):
                        os.unlink(path)
                    else:
                        os.truncate(path, 0)


def _configure_network() -> None:
    netmask = socket.inet_ntoa((2**32 - 2 ** (32 - protocol.PREFIX_LENGTH)).to_bytes(4, "big"))
    anywhere, gateway = _address("0.0.0.0"), _address(protocol.HOST_ADDRESS)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        for request, interface, value in (
            (_SIOCSIFFLAGS, b"lo", struct.pack("H", _IFF_UP)),
            (_SIOCSIFADDR, INTERFACE, _address(protocol.GUEST_ADDRESS)),
            (_SIOCSIFNETMASK, INTERFACE, _address(netmask)),
            (_SIOCSIFFLAGS, INTERFACE, struct.pack("H", _IFF_UP)),
        ):
            fcntl.ioctl(control, request, struct.pack("16s24s", interface, value))
        route = struct.pack("8x16s16s16sH62x", anywhere, gateway, anywhere, _RTF_UP_VIA_GATEWAY)
        fcntl.ioctl(control, _SIOCADDRT, route)


def _address(dotted: str) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(dotted))
