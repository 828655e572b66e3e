"""Finds and installs the host's missing packages, leaving the host's own services alone."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from sandlot_cli.errors import CliError
from sandlot_cli.stack.configuration import ExternalSettings
from sandlot_cli.stack.host.files import write_file
from sandlot_cli.stack.host.processes import SYSTEM_PATH
from sandlot_cli.stack.up import postgres
from sandlot_worker.microvm import guest_image, vm_host
from sandlot_worker.microvm.guest_image.tools import DEBIAN_KEYRING, SUITE

WORKER_NEEDS = guest_image.HOST_PACKAGES | vm_host.HOST_PACKAGES

# The packages' scripts find these first on their PATH. So they start no service, make no cluster,
# and do not enable Debian's nats-server, which would serve every address without credentials.
# Unlike a policy-rc.d, this leaves nothing on the host if the installation is interrupted.
_STUBS = {
    "invoke-rc.d": "",
    "deb-systemd-invoke": "",
    "pg_createcluster": "",
    "deb-systemd-helper": (
        'case "$*" in *was-enabled*nats-server*) exit 1;; esac\n'
        'exec /usr/bin/deb-systemd-helper "$@"'
    ),
}
_WAIT_FOR_OTHER_APT_S = 300
# Debian names each archive key after its release, as in "(12/bookworm)".
_KEY_NAME = f"/{SUITE})".encode()


def missing_packages(external: ExternalSettings) -> list[str]:
    needs = dict(WORKER_NEEDS)
    if not external.nats_url:
        needs["nats-server"] = "nats-server"
    missing = absent(needs)
    if not (external.database_url or postgres.installed_versions()):
        missing.append("postgresql")
    return missing


def absent(needs: Mapping[str, str]) -> list[str]:
    """Takes {program or absolute path: package}, and returns the packages that are missing."""
    return sorted(
        {
            package
            for part, package in needs.items()
            if not (os.path.exists(part) if "/" in part else shutil.which(part, path=SYSTEM_PATH))
        }
    )


def manual_steps(missing: Iterable[str], keyring: Path = Path(DEBIAN_KEYRING)) -> str | None:
    """What the operator must do, where apt cannot bring all that is needed, as on Ubuntu 22.04."""
    steps = []
    if "nats-server" in missing and _is_unknown_to_apt("nats-server"):
        steps.append("put nats-server from a release of NATS's into /usr/local/bin")
    if keyring.exists() and _KEY_NAME not in keyring.read_bytes():
        steps.append(
            f"install Debian 12's own debian-archive-keyring package, since this host's lacks "
            f"the keys of {SUITE}"
        )
    return f"this host needs your help: {'; '.join(steps)}" if steps else None


def _is_unknown_to_apt(name: str) -> bool:
    """Whether apt knows no such package. False if apt has no package lists yet."""
    if not shutil.which("apt-get", path=SYSTEM_PATH):
        return False

    def ask(*argv: str) -> str:
        environ = {**os.environ, "PATH": SYSTEM_PATH}
        return subprocess.run(argv, env=environ, capture_output=True, text=True).stdout

    if not ask("apt-get", "indextargets", "--format=$(FILENAME)", "Identifier: Packages").strip():
        return False
    return name not in ask("apt-cache", "pkgnames", name).split()


def install(packages: Iterable[str]) -> None:
    names = list(packages)
    apt = shutil.which("apt-get", path=SYSTEM_PATH)
    if apt is None:
        raise CliError(
            "this host has no apt-get; install what Debian packages as " + ", ".join(names)
        )
    # Not in /tmp or /run, which may be mounted noexec.
    with tempfile.TemporaryDirectory(prefix="sandlot-install-", dir="/var/lib") as stubs:
        for name, script in _STUBS.items():
            write_file(Path(stubs, name), f"#!/bin/sh\n{script}\n", 0o755)
        path = f"{stubs}:{SYSTEM_PATH}"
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
        if steps := manual_steps(names):
            raise CliError(steps)
        sparing = ("--no-install-recommends", "--no-upgrade", "--no-remove")
        if run("install", "--yes", *sparing, *names):
            raise CliError(f"apt-get could not install {', '.join(names)}; its reason is above")


if __name__ == "__main__":
    # Installs only what a worker needs, for an image or a host that uses external servers.
    install(sorted(set(WORKER_NEEDS.values())))
