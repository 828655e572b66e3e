"""The guest's kernel, its modules and the agent's interpreter: unpacked, never installed."""

import shutil
import struct
from collections.abc import Sequence
from pathlib import Path

from sandlot_worker.microvm.architectures import Architecture
from sandlot_worker.microvm.guest_image import modules
from sandlot_worker.microvm.guest_image.tools import Progress, bootstrap, run

KERNEL = "kernel"
MODULES = "modules"
PUBLIC_ROOTS = "public-roots.pem"
TREE = "tree"
PYTHON = "python3.11"

_PACKAGES = (f"{PYTHON}-minimal", f"lib{PYTHON}-stdlib", "busybox", "kmod", "ca-certificates")
_UNUSED = ("boot", "usr/share", "var")

RECIPE = repr((2, _PACKAGES, modules.RECIPE))


def build_runtime(
    target: Path,
    architecture: Architecture,
    mirror: str | None,
    progress: Progress,
    launcher: Sequence[str],
) -> None:
    tree = target / TREE
    bootstrap(
        tree,
        variant="extract",
        packages=(architecture.kernel_package, *_PACKAGES),
        architecture=architecture,
        mirror=mirror,
        progress=progress,
    )
    (packaged,) = (tree / "boot").glob("vmlinuz-*")
    if architecture.kernel_format == "bzImage":
        packaged.write_bytes(_bzimage_payload(packaged.read_bytes()))
        run(["lz4", "--decompress", packaged, target / KERNEL])
    else:
        shutil.copyfile(packaged, target / KERNEL)
    (target / KERNEL).chmod(0o644)
    progress("packing the modules")
    modules.pack_modules(tree, target / MODULES, launcher)
    roots = sorted((tree / "usr/share/ca-certificates/mozilla").iterdir())
    (target / PUBLIC_ROOTS).write_bytes(
        b"".join(root.read_bytes().strip() + b"\n" for root in roots)
    )
    for name in _UNUSED:
        shutil.rmtree(tree / name)


def _bzimage_payload(image: bytes) -> bytes:
    """The offsets are those of the kernel's x86 boot protocol."""
    setup_sectors = image[0x1F1]
    offset, size = struct.unpack_from("<II", image, 0x248)
    start = (setup_sectors + 1) * 512 + offset
    return image[start : start + size - 4]  # The last four bytes hold the unpacked size.
