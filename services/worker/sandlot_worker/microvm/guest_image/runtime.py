"""The guest's kernel, its modules and the agent's interpreter: unpacked, never installed."""

import shutil
import struct
from pathlib import Path

from sandlot_worker.microvm.architectures import Architecture
from sandlot_worker.microvm.guest_image.tools import ImageBuildError, Progress, bootstrap, run

KERNEL = "kernel"
MODULES = "modules"
TREE = "tree"
PYTHON = "python3.11"

_PACKAGES = (f"{PYTHON}-minimal", f"lib{PYTHON}-stdlib")
_DRIVERS = ("virtio_mmio", "virtio_blk", "virtio_net")
_UNUSED = ("boot", "lib/modules", "usr/share", "var")

RECIPE = repr((1, _PACKAGES, _DRIVERS))


def build_runtime(
    target: Path, architecture: Architecture, mirror: str | None, progress: Progress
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
    (target / MODULES).mkdir()
    for position, module in enumerate(_modules_in_load_order(tree / "lib/modules")):
        shutil.copyfile(module, target / MODULES / f"{position:02}-{module.name}")
    for name in _UNUSED:
        shutil.rmtree(tree / name)


def _bzimage_payload(image: bytes) -> bytes:
    """The offsets are those of the kernel's x86 boot protocol."""
    setup_sectors = image[0x1F1]
    offset, size = struct.unpack_from("<II", image, 0x248)
    start = (setup_sectors + 1) * 512 + offset
    return image[start : start + size - 4]  # The last four bytes hold the unpacked size.


def _modules_in_load_order(folder: Path) -> list[Path]:
    available = {path.stem.replace("-", "_"): path for path in folder.rglob("*.ko")}
    (builtin_list,) = folder.glob("*/modules.builtin")
    builtin = {Path(line).stem.replace("-", "_") for line in builtin_list.read_text().split()}
    ordered: list[Path] = []

    def add(name: str) -> None:
        if name in builtin:
            return
        if name not in available:
            raise ImageBuildError(f"the guest's kernel has no module {name}")
        path = available[name]
        if path not in ordered:
            for dependency in _dependencies(path):
                add(dependency.replace("-", "_"))
            ordered.append(path)

    for driver in _DRIVERS:
        add(driver)
    return ordered


def _dependencies(module: Path) -> list[str]:
    """Read from the module itself: only installing the package would write modules.dep."""
    names = module.read_bytes().partition(b"\0depends=")[2].partition(b"\0")[0]
    return [name for name in names.decode().split(",") if name]
