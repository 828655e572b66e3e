"""A script that sets up a jail, enters it, drops root and executes the VMM.

If the VMM has its own jailer, this script only sets up the jail and executes that jailer.

It starts as the first process of a new pid namespace, in the VM's network namespace. It is a
separate program because a process with threads cannot safely do this between fork and exec. It
imports little, since it runs for every VM.
"""

import ctypes
import marshal
import os
import resource
import stat
import sys

_NEW_MOUNT_IPC_UTS_CGROUP = 0x00020000 | 0x08000000 | 0x04000000 | 0x02000000
_RDONLY, _NOSUID, _NODEV, _NOEXEC, _REMOUNT = 0x1, 0x2, 0x4, 0x8, 0x20
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_DETACH = 0x2
_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 22, 24, 38
_SECCOMP_MODE_FILTER, _INSTRUCTION_BYTES = 2, 8
_SLICE_NS = 10_000_000

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: str | int | None) -> None:
    converted = [
        os.fsencode(value) if isinstance(value, str) else ctypes.c_ulong(value or 0)
        for value in arguments
    ]
    if getattr(_libc, name)(*converted) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}{arguments}: {os.strerror(code)}")


def _bind(source: str, target: str, flags: int) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if os.path.isdir(source):
        os.mkdir(target)
    else:
        os.mknod(target)
    _call("mount", source, target, None, _BIND, None)
    _call("mount", None, target, None, _BIND | _REMOUNT | _NOSUID | _NODEV | flags, None)


def _populate(
    root: str, read_only: dict[str, str], writable: dict[str, str], devices: list[str]
) -> None:
    for target, source in read_only.items():
        _bind(source, root + target, _RDONLY)
    for target, source in writable.items():
        _bind(source, root + target, _NOEXEC)
    os.mkdir(f"{root}/dev")
    for device in devices:
        os.mknod(root + device, stat.S_IFCHR | 0o666, os.stat(device).st_rdev)
    os.mkdir(f"{root}/proc")
    _call("mount", "proc", f"{root}/proc", "proc", _NOSUID | _NODEV | _NOEXEC, "subset=pid")


def _change_root(root: str) -> None:
    os.chdir(root)
    _call("pivot_root", ".", ".")
    _call("umount2", ".", _DETACH)
    os.chdir("/")
    _call("mount", None, "/", None, _BIND | _REMOUNT | _RDONLY | _NOSUID, None)


def _drop_privileges(uid: int, last_capability: int) -> None:
    for capability in range(last_capability + 1):
        _call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)


def _set_long_time_slice(sched_setattr: int) -> None:
    """Lets processes with shorter time slices preempt the VMM as soon as they wake.

    One example is PostgreSQL, when a commit has reached the disk. The VMM's share of the CPU stays
    the same. Before Linux 6.12 this has no effect.
    """
    size_and_policy, unchanged = (48).to_bytes(8, sys.byteorder), bytes(8)
    nice = os.getpriority(os.PRIO_PROCESS, 0).to_bytes(4, sys.byteorder, signed=True) + bytes(4)
    attributes = size_and_policy + unchanged + nice + _SLICE_NS.to_bytes(8, sys.byteorder)
    _libc.syscall(sched_setattr, 0, attributes + bytes(16), 0)


def _install_filter(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    count = len(program) // _INSTRUCTION_BYTES
    header = (ctypes.c_ulong * 2)(count, ctypes.addressof(instructions))
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header), 0, 0)


def enter(plan: dict) -> None:  # type: ignore[type-arg]
    """Puts the calling process, which has one thread, in the jail that `plan` describes."""
    for path in plan["cgroup_files"]:
        with open(path, "wb", buffering=0) as file:
            file.write(b"0")
    with open("/proc/sys/kernel/cap_last_cap", "rb") as limit:
        last_capability = int(limit.read())
    os.umask(0)
    _call("unshare", _NEW_MOUNT_IPC_UTS_CGROUP)
    _call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    options = f"size={plan['spare_bytes']},nr_inodes=1024,mode=755"
    _call("mount", "jail", plan["root"], "tmpfs", _NOSUID, options)
    _populate(plan["root"], plan["read_only"], plan["writable"], plan["devices"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if plan["uid"] is not None:
        _change_root(plan["root"])
        _drop_privileges(plan["uid"], last_capability)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def main() -> None:
    plan = marshal.loads(bytes.fromhex(sys.argv[1]))
    _set_long_time_slice(plan["sched_setattr"])
    enter(plan)
    if plan["seccomp_filter"]:
        _install_filter(plan["seccomp_filter"])
    os.execve(plan["command"][0], plan["command"], {})


if __name__ == "__main__":
    main()
