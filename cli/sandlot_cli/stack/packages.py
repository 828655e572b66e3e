"""Finds and installs the host's missing packages, leaving the host's own services alone."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from sandlot_cli.errors import CliError
from sandlot_cli.stack import postgres
from sandlot_cli.stack.configuration import Outside
from sandlot_cli.stack.files import write_file
from sandlot_cli.stack.processes import SYSTEM_PATH
from sandlot_worker import guest_image, machines

WORKER_NEEDS = guest_image.HOST_PACKAGES | machines.HOST_PACKAGES

# The packages' scripts find these first on their PATH. So they start no service, make no cluster,
# and do not enable Debian's nats-server, which would serve every address without credentials.
# Unlike a policy-rc.d, this leaves nothing on the host if the installation is interrupted.
_STAND_INS = {
    "invoke-rc.d": "",
    "deb-systemd-invoke": "",
    "pg_createcluster": "",
    "deb-systemd-helper": (
        'case "$*" in *was-enabled*nats-server*) exit 1;; esac\n'
        'exec /usr/bin/deb-systemd-helper "$@"'
    ),
}
_WAIT_FOR_OTHER_APT_S = 300


def missing_packages(outside: Outside) -> list[str]:
    needs = dict(WORKER_NEEDS)
    if not outside.nats_url:
        needs["nats-server"] = "nats-server"
    missing = absent(needs)
    if not (outside.database_url or postgres.installed_versions()):
        missing.append("postgresql")
    return missing


def absent(needs: Mapping[str, str]) -> list[str]:
    """Of {a program or an absolute path: its package}, the packages whose part is not there."""
    return sorted(
        {
            package
            for part, package in needs.items()
            if not (os.path.exists(part) if "/" in part else shutil.which(part, path=SYSTEM_PATH))
        }
    )


def install(packages: Iterable[str]) -> None:
    names = list(packages)
    apt = shutil.which("apt-get", path=SYSTEM_PATH)
    if apt is None:
        raise CliError(
            "this host has no apt-get; install what Debian packages as " + ", ".join(names)
        )
    # Not in /tmp or /run, which may be mounted noexec.
    with tempfile.TemporaryDirectory(prefix="sandlot-install-", dir="/var/lib") as stand_ins:
        for name, script in _STAND_INS.items():
            write_file(Path(stand_ins, name), f"#!/bin/sh\n{script}\n", 0o755)
        path = f"{stand_ins}:{SYSTEM_PATH}"
        quiet = {"DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_SUSPEND": "1", "PATH": path}
        options = [f"-oDPkg::Path={path}", f"-oDPkg::Lock::Timeout={_WAIT_FOR_OTHER_APT_S}", "-q"]

        def run(*arguments: str) -> int:
            return subprocess.call(
                [apt, *options, *arguments],
                env={**os.environ, **quiet},
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                umask=0o022,
            )

        # One unreachable source fails the update, though the others may hold all that we need.
        run("update")
        sparing = ("--no-install-recommends", "--no-upgrade", "--no-remove")
        if run("install", "--yes", *sparing, *names):
            raise CliError(f"apt-get could not install {', '.join(names)}; its reason is above")


if __name__ == "__main__":
    # For an image or a host that is to run a worker, beside servers from elsewhere.
    install(sorted(set(WORKER_NEEDS.values())))
