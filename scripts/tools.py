"""Installs the programs that tests take from conda-forge, into Sandlot's cache folder."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sandlot_shared.runtime.settings import HostSettings, load

# Each program, and its packages.
_PACKAGES = {
    "weed": ["seaweedfs >=4.18,<5"],
    "node": ["nodejs >=22.19,<23"],
    "java": ["openjdk >=21,<22"],
    "docker-compose": ["docker-compose >=2.24"],
    "helm": ["kubernetes-helm >=4,<5"],
    "etcd": ["etcd >=3.4,<4"],
    "kube-apiserver": ["kubernetes-server 1.34.*"],
    "prometheus": ["prometheus >=2.34"],
    "tofu": [
        *("opentofu >=1.11,<2", "terraform-provider-aws 6.*", "terraform-provider-helm 3.*"),
        *("terraform-provider-kubernetes 3.*", "terraform-provider-random 3.*"),
    ],
}


def prefix_of(program: str) -> Path:
    return Path(load(HostSettings).cache_dir).absolute() / "test-tools" / program


def ensure_tool(program: str) -> Path:
    """The installer runs apart, as it leaves threads behind."""
    path = prefix_of(program) / "bin" / program
    if not path.exists():
        checkout = Path(__file__).parent.parent
        subprocess.run([sys.executable, "-m", "scripts.tools", program], cwd=checkout, check=True)
    return path


async def _install(packages: list[str], prefix: Path, downloads: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def main() -> None:
    folder = prefix_of("any").parent
    folder.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    with tempfile.TemporaryDirectory(dir=folder) as downloads:
        for program in sys.argv[1:] or _PACKAGES:
            prefix, draft = prefix_of(program), Path(downloads, "prefixes", program)
            if (prefix / "bin" / program).exists():
                continue
            print(f"Installing {program} into {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            # Each finds its libraries by a relative path, so it still runs after the move.
            asyncio.run(_install(_PACKAGES[program], draft, Path(downloads)))
            draft.rename(prefix)


if __name__ == "__main__":
    main()
