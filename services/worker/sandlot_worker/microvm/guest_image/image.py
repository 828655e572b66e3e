"""The three files that a guest boots from."""

import hashlib
import mmap
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from msgspec import Struct

from sandlot_shared.domain.built_ins import BUILT_INS
from sandlot_shared.protocol.wire import DEFAULT_TEMPLATE
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.architectures import Architecture, guest_architecture, is_foreign
from sandlot_worker.microvm.guest_image import foreign, initramfs, rootfs, runtime
from sandlot_worker.microvm.guest_image.cache import Cache, digest_of
from sandlot_worker.microvm.guest_image.contents import CONTENTS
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

    # Hold the disks that were prepared, so that no build below prunes one as unused.
    for name in BUILT_INS:
        find_root_disk(settings, name)

    def running_guest_programs() -> AbstractContextManager[Sequence[str]]:
        return _running_guest_programs(settings, progress)

    def build_runtime(target: Path) -> None:
        with running_guest_programs() as launcher:
            runtime.build_runtime(
                target, architecture, mirror, lambda s: progress(f"Kernel: {s}"), launcher
            )

    def build_initramfs(target: Path) -> None:
        progress("Agent: packing the initramfs")
        with running_guest_programs() as launcher:
            initramfs.build_initramfs(target, runtime_entry, architecture, launcher)

    runtime_entry = cache.entry("runtime", runtime.RECIPE, build_runtime)
    initramfs_entry = cache.entry(
        "initramfs",
        runtime_entry.name + digest_of(runtime_entry) + initramfs.recipe(),
        build_initramfs,
    )
    rootfs_entry = ensure_root_disk(
        settings, DEFAULT_TEMPLATE, lambda step: progress(f"Base template: {step}")
    )
    digests = "".join(map(digest_of, (runtime_entry, initramfs_entry, rootfs_entry)))
    return GuestImage(
        kernel=runtime_entry / runtime.KERNEL,
        initramfs=initramfs_entry / initramfs.INITRAMFS,
        rootfs=rootfs_entry / rootfs.ROOTFS,
        digest=hashlib.sha256(digests.encode()).hexdigest(),
        architecture=architecture,
    )


def find_root_disk(settings: HostSettings, name: str) -> Path | None:
    """The cache's entry for a built-in template, or None if it is not built yet."""
    cache = cache_for(settings)
    # The packages are kept too, so that an upgrade that changes only our files needs no network.
    cache.find(f"{name}-packages", CONTENTS[name].packages_recipe)
    return cache.find(f"{name}-disk", _disk_recipe(name))


def ensure_root_disk(settings: HostSettings, name: str, progress: Progress) -> Path:
    """Like `find_root_disk`, but builds what is missing. Raises `ImageBuildError`."""
    cache, contents = cache_for(settings), CONTENTS[name]

    def install_packages(target: Path) -> None:
        architecture, mirror = guest_architecture(settings), settings.debian_mirror
        with _running_guest_programs(settings, progress) as launcher:
            rootfs.install_packages(target, contents, architecture, mirror, progress, launcher)

    def write_disk(target: Path) -> None:
        packages = cache.entry(f"{name}-packages", contents.packages_recipe, install_packages)
        progress("writing the disk")
        rootfs.write_disk(target, contents, packages, BUILT_INS[name].min_disk_mib)

    return cache.entry(f"{name}-disk", _disk_recipe(name), write_disk)


def _disk_recipe(name: str) -> str:
    return repr((CONTENTS[name].disk_recipe, BUILT_INS[name].min_disk_mib))


def _running_guest_programs(
    settings: HostSettings, progress: Progress
) -> AbstractContextManager[Sequence[str]]:
    """Yields the command prefix under which this host can run the guest's programs."""
    architecture, mirror = guest_architecture(settings), settings.debian_mirror
    if not is_foreign(architecture):
        return nullcontext(())

    def build(target: Path) -> None:
        foreign.build_emulator(target, architecture, mirror, lambda s: progress(f"emulator: {s}"))

    emulator = cache_for(settings).entry("emulator", foreign.RECIPE, build)
    return foreign.emulating(architecture, emulator)


def kernel_release(image: GuestImage) -> str:
    with image.kernel.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        found = re.search(rb"Linux version (\d[!-~]*)", code)
        return found[1].decode() if found else f"of image {image.digest}"
