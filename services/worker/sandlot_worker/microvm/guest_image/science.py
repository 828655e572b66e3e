"""The root disk `base-science`: `base` with an IPython kernel, numpy, pandas and matplotlib.

It is built on the host, where that takes minutes; an emulated guest would need an hour. Run this
module to build it ahead of its first use.
"""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from sandlot_shared.runtime.settings import HostSettings, load
from sandlot_worker.microvm.architectures import guest_architecture
from sandlot_worker.microvm.guest_image import rootfs
from sandlot_worker.microvm.guest_image.image import cache_for
from sandlot_worker.microvm.guest_image.tools import ImageBuildError
from sandlot_worker.microvm.host.programs import HostError

DISK_MIB = 2048

_PACKAGES = (
    *("python3-aiohttp", "python3-ipykernel", "python3-jupyter-client", "python3-matplotlib"),
    # Without munkres, fonttools would bring SciPy, and that a C++ compiler.
    *("python3-matplotlib-inline", "python3-munkres", "python3-numpy", "python3-pandas"),
)


def ensure(settings: HostSettings) -> Path:
    def build(target: Path) -> None:
        rootfs.build_rootfs(
            target,
            guest_architecture(settings),
            settings.debian_mirror,
            lambda step: print(f"base-science: {step}", file=sys.stderr),
            more_packages=_PACKAGES,
            size_mib=DISK_MIB,
        )

    recipe = repr((rootfs.RECIPE, _PACKAGES, DISK_MIB))
    return cache_for(settings).entry("science", recipe, build) / rootfs.ROOTFS


async def ensure_in_subprocess() -> Path:
    """Runs `ensure` in its own process group, so that a cancellation can kill all of it."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", __name__),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        path, stderr = await process.communicate()
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise
    if process.returncode:
        raise HostError(stderr.decode(errors="replace")[-2000:])
    return Path(os.fsdecode(path.strip()))


if __name__ == "__main__":
    try:
        print(ensure(load(HostSettings)))
    except ImageBuildError as error:
        sys.exit(f"could not build base-science: {error}")
