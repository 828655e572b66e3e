"""Becomes root through sudo, and remembers who asked."""

import os
import shutil
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandlot_cli.errors import CliError
from sandlot_cli.stack.host.interpreter import missing_calls
from sandlot_cli.stack.host.processes import Identity


def is_site_variable(name: str) -> bool:
    """Whether it describes the host's proxy, certificates or telemetry, which services need too."""
    return name.lower().endswith("_proxy") or name.startswith(("SSL_CERT_", "OTEL_"))


def is_store_variable(name: str) -> bool:
    """Whether it leads to the S3 bucket, which the snapshotter alone may reach."""
    return name.startswith("AWS_")


def require_linux() -> None:
    """Fails unless this is Linux, with a Python that has the system calls that the stack needs."""
    if sys.platform != "linux":
        raise CliError(
            "the stack needs Linux. Run it on a Linux machine or VM, and reach it from here "
            "by setting SANDLOT_URL and SANDLOT_API_KEY"
        )
    if missing := missing_calls():
        raise CliError(
            f"the stack cannot run on this Python, which lacks {missing[0]}, as conda's do. "
            "Install Sandlot into a venv of your distribution's Python, or of one from pyenv"
        )


def tighten_umask() -> None:
    """Whatever the caller's umask, no other user may change what root later reads or runs."""
    os.umask(os.umask(0o077) | 0o022)


def become_root() -> None:
    """Returns at once for root. For anyone else, runs this command again through sudo."""
    require_linux()
    if os.geteuid() == 0:
        tighten_umask()
        return
    sudo = shutil.which("sudo")
    if sudo is None:
        raise CliError("this needs root, and sudo is not installed; run it as root")
    # Pass the variables by name, because every user can read a command line.
    kept = [
        name
        for name in os.environ
        if name.startswith("SANDLOT_")
        or name == "XDG_CONFIG_HOME"
        or is_site_variable(name)
        or is_store_variable(name)
    ]
    options = [f"--preserve-env={','.join(kept)}"] if kept else []
    # Root must not write bytecode into the caller's installation: the caller could not delete it.
    settings = ["PYTHONDONTWRITEBYTECODE=1"]
    if site.USER_SITE and Path(__file__).is_relative_to(site.USER_SITE):
        settings.append(f"PYTHONPATH={site.USER_SITE}")
    command = [sys.executable, "-P", "-m", "sandlot_cli", *sys.argv[1:]]
    os.execv(sudo, [sudo, *options, "env", *settings, *command])


def sudo_caller() -> Identity | None:
    """The user on whose behalf root is running this, if any."""
    uid, gid = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if os.geteuid() == 0 and uid.isdigit() and gid.isdigit() and int(uid) != 0:
        return Identity(int(uid), int(gid))
    return None


@contextmanager
def acting_as(user: Identity) -> Iterator[None]:
    group = os.getegid()
    os.setegid(user.gid)
    os.seteuid(user.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
