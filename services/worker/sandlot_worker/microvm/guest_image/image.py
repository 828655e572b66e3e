"""The three files that a guest boots from."""

import hashlib
import mmap
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from msgspec import Struct

from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.architectures import Architecture, guest_architecture, is_foreign
from sandlot_worker.microvm.guest_image import foreign, initramfs, rootfs, runtime
from sandlot_worker.microvm.guest_image.cache import Cache, digest_of
from sandlot_worker.microvm.guest_image.tools import SUITE, Progress

# Raise this when the cache's own layout changes. Each part has a version in its recipe.
_FORMAT = 1


class GuestImage(Struct, frozen=True):
    kernel: Path
    initramfs: Path
    rootfs: Path
    digest: str
    architecture: Architecture


def cache_for(settings: HostSettings) -> Cache:
    name = f"guest-v{_FORMAT}-{SUITE}-{guest_architecture(settings).debian_name}"
    return Cache(Path(settings.cache_dir).absolute() / name)


def ensure_guest_image(
    settings: HostSettings, progress: Progress = lambda step: None
) -> GuestImage:
    """Build the parts that the cache lacks, which needs root. Raises `ImageBuildError`."""
    architecture = guest_architecture(settings)
    mirror = settings.debian_mirror
    cache = cache_for(settings)

    def build_emulator(target: Path) -> None:
        foreign.build_emulator(target, architecture, mirror, lambda s: progress(f"Emulator: {s}"))

    def running_guest_programs() -> AbstractContextManager[Sequence[str]]:
        return foreign.emulating(architecture, emulator) if emulator else nullcontext(())

    def build_runtime(target: Path) -> None:
        with running_guest_programs() as launcher:
            runtime.build_runtime(
                target, architecture, mirror, lambda s: progress(f"Kernel: {s}"), launcher
            )

    def build_rootfs(target: Path) -> None:
        with running_guest_programs() as launcher:
            rootfs.build_rootfs(
                target, architecture, mirror, lambda s: progress(f"Base template: {s}"), launcher
            )

    def build_initramfs(target: Path) -> None:
        progress("Agent: packing the initramfs")
        with running_guest_programs() as launcher:
            initramfs.build_initramfs(target, runtime_entry, architecture, launcher)

    emulator = None
    if is_foreign(architecture):
        emulator = cache.entry("emulator", foreign.RECIPE, build_emulator)
    runtime_entry = cache.entry("runtime", runtime.RECIPE, build_runtime)
    initramfs_entry = cache.entry(
        "initramfs",
        runtime_entry.name + digest_of(runtime_entry) + initramfs.recipe(),
        build_initramfs,
    )
    rootfs_entry = cache.entry("rootfs", rootfs.RECIPE, build_rootfs)
    digests = "".join(map(digest_of, (runtime_entry, initramfs_entry, rootfs_entry)))
    return GuestImage(
        kernel=runtime_entry / runtime.KERNEL,
        initramfs=initramfs_entry / initramfs.INITRAMFS,
        rootfs=rootfs_entry / rootfs.ROOTFS,
        digest=hashlib.sha256(digests.encode()).hexdigest(),
        architecture=architecture,
    )


def kernel_release(image: GuestImage) -> str:
    with image.kernel.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        found = re.search(rb"Linux version (\d[!-~]*)", code)
        return found[1].decode() if found else f"of image {image.digest}"
