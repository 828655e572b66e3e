"""Fills the cache with what the tests need. Each part keeps one CPU busy, so two run at once."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

_LANES = (
    ["sandlot_worker.microvm.guest_image base docker science"],
    ["scripts.tools", "scripts.e2b_clients", "sandlot_worker.microvm.guest_image dev"],
)


def _all_succeed(modules: list[str]) -> bool:
    return not any(
        subprocess.call([sys.executable, "-m", *each.split()], stdout=subprocess.DEVNULL)
        for each in modules
    )


if __name__ == "__main__":
    with ThreadPoolExecutor(len(_LANES)) as threads:
        sys.exit(not all(threads.map(_all_succeed, _LANES)))
