"""Runs a service as a user who cannot enter the folder of Python or Sandlot, such as /root.

Root runs this module with a uid, a gid and a package. In a new mount namespace, it mounts an empty
tmpfs over each closed folder, and bind-mounts only the import path back in. The service gains no
access to the rest of the home folder, and no permission on the host changes.

A running stack's plan names this module, so moving it would break restarts after an upgrade.
"""

import ctypes
import os
import runpy
import stat
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
# Our packages, plus one dependency and one module of the standard library.
_SAMPLES = ("sandlot_api", "sandlot_scheduler", "sandlot_shared", "msgspec", "json")

_libc = ctypes.CDLL(None, use_errno=True)


def first_unreadable() -> Path | None:
    """A folder whose source files others cannot read, as under umask 077. No mount can fix that."""
    for name in _SAMPLES:
        spec = find_spec(name)
        assert spec and spec.origin
        package = Path(spec.origin).parent
        sources = package.rglob("*.py")
        if not all(_is_open(each, stat.S_IROTH) and _is_open(each.parent) for each in sources):
            return package.parent
    return None


def _is_open(path: Path, bits: int = stat.S_IXOTH) -> bool:
    return path.stat().st_mode & bits == bits


def _needed_paths() -> Iterator[Path]:
    libraries = [f"{sys.base_prefix}/lib", *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    for entry in filter(os.path.exists, (*sys.path, *libraries)):
        # A symlink may point into a closed folder or lie in one, so both paths are needed.
        for path in (Path(entry).resolve(), Path(entry).absolute()):
            yield from path.iterdir() if path.is_dir() and not _is_open(path) else [path]


def _expose(paths: list[Path]) -> None:
    _check(_libc.unshare(_CLONE_NEWNS), "unshare")
    # The host's unmounts still arrive here, and none of these mounts reaches the host.
    _mount("none", Path("/"), _MS_REC | _MS_SLAVE)
    originals = {path: os.open(path, os.O_PATH) for path in paths if path.exists()}
    for path, descriptor in originals.items():
        source = f"/proc/self/fd/{descriptor}"
        above = (each for each in reversed(path.parents) if each.exists())
        if closed := next((each for each in above if not _is_open(each)), None):
            _mount("tmpfs", closed, 0, b"mode=0755")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.mkdir() if os.path.isdir(source) else path.touch()
            _mount(source, path, _MS_BIND | _MS_REC)
        os.close(descriptor)


def _mount(source: str, target: Path, flags: int, options: bytes | None = None) -> None:
    result = _libc.mount(source.encode(), bytes(target), b"tmpfs", ctypes.c_ulong(flags), options)
    _check(result, f"mount on {target}")


def _check(result: int, what: str) -> None:
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot {what}: {os.strerror(code)}")


def main() -> None:
    uid, gid, package = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    # Sort each folder before its contents, and each symlink after its target.
    _expose(sorted(set(_needed_paths()), key=lambda path: (path != path.resolve(), path)))
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    del sys.argv[1:]
    runpy.run_module(package, run_name="__main__")


if __name__ == "__main__":
    main()
