"""Finds Firecracker and its jailer."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.host.programs import HostError, run_program

OLDEST_VERSION = "1.16.1"
PROGRAMS = ("firecracker", "jailer")


@dataclass(frozen=True)
class FirecrackerBinaries:
    folder: Path
    # Symlinks are resolved, so that installing another version does not affect a running worker.
    firecracker: Path
    jailer: Path
    version: str


def install_folder(settings: HostSettings) -> Path:
    return Path(settings.firecracker_dir or Path(settings.cache_dir, "firecracker"))


def find_firecracker(settings: HostSettings) -> FirecrackerBinaries:
    """Raises `HostError` if a program is missing or has the wrong version. Blocking."""
    folder = install_folder(settings)
    if not settings.firecracker_dir and not (folder / "firecracker").exists():
        on_path = shutil.which("firecracker")
        folder = Path(on_path).parent if on_path else folder
    return inspect_folder(folder)


def inspect_folder(folder: Path) -> FirecrackerBinaries:
    firecracker, jailer = (folder / name for name in PROGRAMS)
    version, jailer_version = _version_of(firecracker), _version_of(jailer)
    if version_numbers(version) < version_numbers(OLDEST_VERSION):
        raise HostError(f"{firecracker} is {version}, and Sandlot needs {OLDEST_VERSION} or later")
    if jailer_version != version:
        raise HostError(f"{jailer} is {jailer_version}, but its Firecracker is {version}")
    return FirecrackerBinaries(folder, firecracker.resolve(), jailer.resolve(), version)


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _version_of(program: Path) -> str:
    if not program.is_file():
        raise HostError(f"there is no {program}")
    try:
        found = re.search(r"v(\d+\.\d+\.\d+)", run_program(str(program), "--version"))
    except OSError as error:
        raise HostError(f"{program} does not run: {error.strerror}") from None
    if found is None:
        raise HostError(f"{program} gave no version")
    return found[1]
