"""Installs the programs that tests take from conda-forge, into Sandlot's cache folder."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sandlot_shared.settings import HostSettings, load

# Each program, and its package.
_PACKAGES = {"weed": "seaweedfs >=4.18,<5", "node": "nodejs >=22.19,<23"}


def prefix_of(program: str) -> Path:
    return Path(load(HostSettings).cache_dir).absolute() / "test-tools" / program


def ensure_tool(program: str) -> Path:
    """The installer runs apart, as it leaves threads behind."""
    path = prefix_of(program) / "bin" / program
    if not path.exists():
        checkout = Path(__file__).parent.parent
        subprocess.run([sys.executable, "-m", "scripts.tools"], cwd=checkout, check=True)
    return path


async def _install(package: str, prefix: Path, downloads: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [package],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def main() -> None:
    folder = prefix_of("any").parent
    folder.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    for program, package in _PACKAGES.items():
        prefix = prefix_of(program)
        if not (prefix / "bin" / program).exists():
            print(f"Installing {package} into {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            # Each finds its libraries by a relative path, so it still runs after the move.
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                asyncio.run(_install(package, Path(scratch, "prefix"), Path(scratch)))
                Path(scratch, "prefix").rename(prefix)


if __name__ == "__main__":
    main()
