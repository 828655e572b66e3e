"""The outer guest's disks. All but the checkout's are built once, into the cache."""

import compileall
import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from sandlot_cli.stack.host.packages import WORKER_NEEDS
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm import guest_image
from sandlot_worker.microvm.architectures import X86_64
from sandlot_worker.microvm.guest_image.cache import Cache
from sandlot_worker.microvm.guest_image.tools import SUITE, Progress, bootstrap, run

CHECKOUT = Path(__file__).resolve().parents[2]
PYTHON = "python3.11"
DISK = "disk.ext4"
KERNEL = "vmlinuz"

_PACKAGES = sorted(
    {
        *WORKER_NEEDS.values(),
        *(X86_64.kernel_package, X86_64.qemu_package, "python3", "kmod", "iproute2", "procps"),
        *("postgresql", "nats-server", "git", "netbase", "ca-certificates"),
    }
)
_BOOTSTRAP_OPTIONS = (
    *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "man", "locale")),
    # The stack makes its own cluster, and the kernel reads NVMe and ext4 without an initramfs.
    '--essential-hook=mkdir -p "$1/etc/postgresql-common" "$1/etc/initramfs-tools"',
    "--essential-hook=echo create_main_cluster=false"
    ' > "$1/etc/postgresql-common/createcluster.conf"',
    '--essential-hook=chroot "$1" dpkg-divert --rename /usr/sbin/update-initramfs',
    '--essential-hook=ln -s /bin/true "$1/usr/sbin/update-initramfs"',
)
# The real init comes with the checkout, so that editing it rebuilds nothing.
_FIRST_INIT = """#!/bin/sh -e
export PATH=/usr/sbin:/usr/bin
modprobe -a virtio_pci virtio_blk
mount -t proc proc /proc
mountpoint -q /dev || mount -t devtmpfs devtmpfs /dev
mount -t ext4 /dev/vda /mnt
exec bash /mnt/checkout/tests/lab/init.sh
"""
_SPARE_MIB = 256


@dataclass(frozen=True)
class CachedDisks:
    kernel: Path
    root: Path
    venv: Path
    guest_image: Path


def ensure_cached_disks(settings: HostSettings, progress: Progress) -> CachedDisks:
    cache = Cache(Path(settings.cache_dir).absolute() / f"lab-{SUITE}")
    image = guest_image.ensure_guest_image(settings, progress)
    image_entries = [path.parent for path in (image.kernel, image.initramfs, image.rootfs)]
    installed = sorted(f"{each.name} {each.version}" for each in importlib.metadata.distributions())
    root = cache.entry(
        "root",
        repr((_PACKAGES, _BOOTSTRAP_OPTIONS, _FIRST_INIT)),
        lambda target: _build_root(target, settings.debian_mirror, progress),
    )
    venv = cache.entry(
        "venv", repr((sys.prefix, installed)), lambda target: _build_venv(target, progress)
    )
    images = cache.entry(
        "guest-image",
        repr([entry.name for entry in image_entries]) + image.digest,
        lambda target: _build_guest_image(target, image_entries, progress),
    )
    return CachedDisks(root / KERNEL, root / DISK, venv / DISK, images / DISK)


def copy_checkout(target: Path) -> None:
    """The files that git tracks or would add, as they are now."""
    # Under sudo the checkout is another user's, which git would refuse to read.
    git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", str(CHECKOUT)]
    listing = [*git, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, text=True).split("\0"):
        source, copy = CHECKOUT / name, target / name
        if source.is_file():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, copy)
            # Bytecode is checked against its source's time, so stale copies do no harm.
            for compiled in source.parent.glob(f"__pycache__/{source.stem}.*.pyc"):
                (copy.parent / "__pycache__").mkdir(exist_ok=True)
                shutil.copy2(compiled, copy.parent / "__pycache__")
    compileall.compile_dir(target, quiet=2)


def pack(tree: Path, disk: Path) -> None:
    """Turns `tree` into a disk, and removes it."""
    used_mib = int(subprocess.check_output(["du", "-sm", tree]).split()[0])
    size = f"{used_mib * 5 // 4 + _SPARE_MIB}M"
    layout = ("-b", "4096", "-i", "8192", "-O", "^has_journal")
    run(["mkfs.ext4", "-q", *layout, "-d", tree, disk, size])
    shutil.rmtree(tree)


def _build_root(target: Path, mirror: str | None, progress: Progress) -> None:
    tree = target / "tree"
    bootstrap(
        tree,
        variant="minbase",
        packages=_PACKAGES,
        architecture=X86_64,
        mirror=mirror,
        progress=lambda step: progress(f"Outer guest: {step}"),
        options=_BOOTSTRAP_OPTIONS,
    )
    (kernel,) = (tree / "boot").glob("vmlinuz-*")
    kernel.rename(target / KERNEL)
    (tree / "etc/hosts").write_text("127.0.0.1\tlocalhost lab\n")
    (tree / "init").write_text(_FIRST_INIT)
    (tree / "init").chmod(0o755)
    pack(tree, target / DISK)


def _build_venv(target: Path, progress: Progress) -> None:
    progress("Outer guest: packing the Python packages")
    tree = target / "tree"
    packages = tree / "lib" / PYTHON / "site-packages"
    shutil.copytree(sysconfig.get_path("purelib"), packages)
    compileall.compile_dir(packages, quiet=2)
    (tree / "bin").mkdir()
    (tree / "bin/python").symlink_to(f"/usr/bin/{PYTHON}")
    (tree / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    pack(tree, target / DISK)


def _build_guest_image(target: Path, entries: list[Path], progress: Progress) -> None:
    progress("Outer guest: packing the guest image")
    tree = target / "tree"
    folder = tree / entries[0].parent.name
    folder.mkdir(parents=True)
    run(["cp", "--archive", "--sparse=always", *entries, folder])
    pack(tree, target / DISK)
