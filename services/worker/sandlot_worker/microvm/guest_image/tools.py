"""Runs the host programs that build the guest image."""

import os
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from sandlot_worker.microvm.architectures import Architecture

Progress = Callable[[str], None]

SUITE = "bookworm"
DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"

# A program or an absolute path to look for, and the package that brings it.
HOST_PACKAGES = {
    "mmdebstrap": "mmdebstrap",
    "lz4": "lz4",
    "mkfs.ext4": "e2fsprogs",
    "unshare": "util-linux",
    DEBIAN_KEYRING: "debian-archive-keyring",
}

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
_LINES_IN_ERROR = 20


class ImageBuildError(Exception):
    pass


def run(argv: Sequence[str | Path], on_line: Progress | None = None) -> None:
    """Run a program, without the caller's locale, umask or Python settings."""
    environment = {name: os.environ[name] for name in _PROXY_VARIABLES if name in os.environ}
    environment |= {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            umask=0o022,
            errors="replace",
        )
    except FileNotFoundError:
        raise ImageBuildError(f"{argv[0]} is not installed") from None
    tail: deque[str] = deque(maxlen=_LINES_IN_ERROR)
    with process:
        assert process.stdout is not None
        for line in process.stdout:
            tail.append(line)
            if on_line:
                on_line(line.rstrip())
    if process.returncode != 0:
        raise ImageBuildError(f"{argv[0]} exited with {process.returncode}:\n{''.join(tail)}")


def bootstrap(
    tree: Path,
    *,
    variant: str,
    packages: Sequence[str],
    architecture: Architecture,
    mirror: str | None,
    progress: Progress,
    options: Sequence[str] = (),
    launcher: Sequence[str] = (),
    suite: str = SUITE,
) -> None:
    """Fill `tree` from Debian's archive, whatever the host's own distribution is."""

    def report_step(line: str) -> None:
        if line.startswith("I: ") and line.endswith("..."):
            progress(line.removeprefix("I: ").removesuffix("..."))

    run(
        [
            *launcher,
            # In its own mount namespace, a killed build leaves no /dev or /proc in the tree.
            *("unshare", "--mount", "mmdebstrap", "--mode=root", "--format=directory"),
            # This check looks for an emulator that is installed on the host.
            "--skip=check/qemu",
            f"--variant={variant}",
            f"--architectures={architecture.debian_name}",
            f"--keyring={DEBIAN_KEYRING}",
            f"--include={','.join(packages)}",
            *options,
            suite,
            tree,
            *([mirror] if mirror else []),
        ],
        report_step,
    )
