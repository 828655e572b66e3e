"""Runs the host's own programs."""

import os
import shutil
import subprocess

# sudo and service managers often leave the sbin folders out of PATH.
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TIMEOUT_S = 120


class HostError(Exception):
    """The host lacks or refuses something that VMs need. The message is for its operator."""


def find_program(name: str) -> str:
    path = shutil.which(name) or shutil.which(name, path=_SYSTEM_PATH)
    if path is None:
        raise HostError(f"{name} is not installed")
    return path


def run_program(name: str, *arguments: str | os.PathLike[str], stdin: str = "") -> str:
    try:
        result = subprocess.run(
            [find_program(name), *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_S,
            # Otherwise a Ctrl-C in `sandlot up` would kill the program, which would look like a
            # fault of the host.
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise HostError(f"{name} did not finish within {_TIMEOUT_S} s") from None
    if result.returncode != 0:
        raise HostError(f"{name} failed: {result.stderr.strip()}")
    return result.stdout
