"""The initramfs: the agent, the part of Python that it imports, and the kernel's modules."""

import hashlib
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import sandlot_guest
from sandlot_guest import protocol
from sandlot_worker.microvm.architectures import Architecture
from sandlot_worker.microvm.guest_image.runtime import MODULES, PUBLIC_ROOTS, PYTHON, TREE
from sandlot_worker.microvm.guest_image.tools import run

INITRAMFS = "initramfs.cpio"

_AGENT_SOURCE = Path(sandlot_guest.__file__).parent
_KERNEL_SCRIPT = _AGENT_SOURCE / "sessions/in_sandbox/kernel.py"
_LIBRARY_FOLDER = f"usr/lib/{PYTHON}"
_SHARED_LIBRARIES = (
    *("libc.so.6", "libm.so.6", "libz.so.1", "libexpat.so.1", "libffi.so.8"),
    "libresolv.so.2",
)
_INIT = f"#!/usr/bin/{PYTHON} -SB\nfrom sandlot_guest.main import main\nmain()\n"

# Run by the guest's interpreter, whose bytecode may not be the host's. It leaves in /out a
# compiled copy of each module that the agent imports.
_COLLECT_MODULES = """
import sys
import encodings.utf_8, sandlot_guest.main
paths = [getattr(module, "__file__", None) for module in sys.modules.values()]
import os, py_compile, shutil
for path in filter(None, paths):
    os.makedirs("/out" + os.path.dirname(path), exist_ok=True)
    if path.endswith(".py"):
        mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(path, "/out" + path + "c", doraise=True, invalidation_mode=mode)
    else:
        shutil.copy(path, "/out" + path)
"""


def recipe() -> str:
    sources = hashlib.sha256()
    for path in sorted(_AGENT_SOURCE.rglob("*.py")):
        name = bytes(path.relative_to(_AGENT_SOURCE))
        sources.update(name + hashlib.sha256(path.read_bytes()).digest())
    return repr((2, _SHARED_LIBRARIES, _INIT, _COLLECT_MODULES, sources.hexdigest()))


def build_initramfs(
    target: Path, runtime: Path, architecture: Architecture, launcher: Sequence[str] = ()
) -> None:
    with tempfile.TemporaryDirectory(dir=target) as scratch:
        tree = Path(scratch) / TREE
        run(["cp", "--archive", "--link", runtime / TREE, tree])
        shutil.copytree(
            _AGENT_SOURCE,
            tree / _LIBRARY_FOLDER / _AGENT_SOURCE.name,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        run([*launcher, "chroot", tree, f"/usr/bin/{PYTHON}", "-SB", "-c", _COLLECT_MODULES])
        files = _read_files(tree / "out") | _read_files(runtime / MODULES)
        files[f"usr/share/{PUBLIC_ROOTS}"] = (runtime / PUBLIC_ROOTS).read_bytes()
        files["init"] = _INIT.encode()
        files[protocol.KERNEL_SCRIPT.lstrip("/")] = _KERNEL_SCRIPT.read_bytes()
        files[f"usr/bin/{PYTHON}"] = (tree / "usr/bin" / PYTHON).read_bytes()
        # It is the kernel's modprobe. kmod's would bring 6 MiB of libraries.
        files["sbin/busybox"] = (tree / "bin/busybox").read_bytes()
        loader = PurePosixPath(architecture.dynamic_loader)
        files[str(loader)] = _read_library(tree, architecture, loader.name)
        for name in _SHARED_LIBRARIES:
            files[f"lib/{architecture.multiarch_triplet}/{name}"] = _read_library(
                tree, architecture, name
            )
    # Left uncompressed: an emulated CPU copies much faster than it inflates.
    (target / INITRAMFS).write_bytes(b"".join(_cpio(files)))
    (target / INITRAMFS).chmod(0o644)


def _read_files(folder: Path) -> dict[str, bytes]:
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def _read_library(tree: Path, architecture: Architecture, name: str) -> bytes:
    path = tree / "lib" / architecture.multiarch_triplet / name
    if not path.exists():
        path = tree / "usr" / path.relative_to(tree)
    return path.read_bytes()


def _cpio(files: dict[str, bytes]) -> Iterator[bytes]:
    """An archive in the "newc" format. The same files always give the same bytes."""
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    members = [
        *((name, stat.S_IFDIR | 0o755, b"") for name in sorted(folders)),
        *((name, stat.S_IFREG | 0o755, data) for name, data in sorted(files.items())),
        ("TRAILER!!!", 0, b""),
    ]
    for inode, (name, mode, data) in enumerate(members, start=1):
        path = name.encode() + b"\0"
        numbers = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(path), 0)
        header = b"070701" + b"".join(b"%08x" % number for number in numbers)
        for part in (header + path, data):
            yield part + b"\0" * (-len(part) % 4)
