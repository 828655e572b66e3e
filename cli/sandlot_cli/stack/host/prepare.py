"""Installs the host's packages and builds the guest image.

`main` does both without starting a stack. Its arguments name further programs to install.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sandlot_cli.errors import CliError
from sandlot_cli.stack.configuration import Configuration, configure
from sandlot_cli.stack.host import packages
from sandlot_cli.stack.host.privileges import tighten_umask
from sandlot_cli.stack.progress import Progress
from sandlot_shared.runtime.settings import DEFAULT_DATA_DIR
from sandlot_worker.microvm.architectures import guest_architecture
from sandlot_worker.microvm.guest_image import HOST_PACKAGES, ImageBuildError, ensure_guest_image
from sandlot_worker.microvm.guest_image.image import ensure_root_disk


def ensure_packages(missing: list[str], install: bool, progress: Progress) -> None:
    if missing and install:
        progress.step(f"Installing {', '.join(missing)}")
        packages.install(missing)
        missing = []
    if steps := packages.manual_steps(missing):
        raise CliError(steps)
    if missing:
        raise CliError(
            f"these packages are missing: {', '.join(missing)}. "
            "Run `sandlot up --install-deps`, or install them yourself"
        )


def ensure_image(configuration: Configuration, progress: Progress) -> None:
    try:
        ensure_guest_image(configuration.host, progress.step)
    except ImageBuildError as error:
        raise CliError(f"could not build the guest: {error}") from None


def prepare_templates(names: Sequence[str], install: bool) -> None:
    """Builds their root disks, and the kernel and the agent that they boot with."""
    progress = Progress()
    tighten_umask()
    configuration = configure(Path(DEFAULT_DATA_DIR))
    ensure_packages(packages.absent(HOST_PACKAGES), install, progress)
    ensure_image(configuration, progress)

    def report(name: str, step: str) -> None:
        progress.step(f"{name}: {step}")

    for name in names:
        try:
            ensure_root_disk(configuration.host, name, partial(report, name))
        except ImageBuildError as error:
            raise CliError(f"could not build {name}: {error}") from None
        report(name, f"ready in {configuration.host.cache_dir}")


def main() -> None:
    progress = Progress()
    tighten_umask()
    try:
        configuration = configure(Path(DEFAULT_DATA_DIR))
        guest = guest_architecture(configuration.host)
        # Each is a program, with `=package` where its package has another name.
        programs = {each.partition("=")[0]: each.rpartition("=")[2] for each in sys.argv[1:]}
        extras = packages.absent(programs | {guest.qemu_binary: guest.qemu_package})
        missing = {*packages.missing_packages(configuration.external), *extras}
        ensure_packages(sorted(missing), True, progress)
        ensure_image(configuration, progress)
    except CliError as error:
        sys.exit(f"sandlot: {error.message}")
