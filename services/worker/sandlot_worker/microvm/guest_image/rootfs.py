"""Makes the root disk of a built-in template, in two stages that are cached apart.

Installing the packages takes minutes, and gives an archive. Adding our own files and writing the
disk takes seconds.
"""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from sandlot_guest.protocol import HOST_ADDRESS
from sandlot_worker.microvm.architectures import Architecture
from sandlot_worker.microvm.guest_image.tools import SUITE, Progress, bootstrap, run

ROOTFS = "rootfs.ext4"

_ARCHIVE = "packages.tar"
_TAR = ("tar", "--numeric-owner", "--xattrs", "--xattrs-include=*")
_LEFT_OUT = ("/usr/share/man/*", "/usr/share/info/*", "/usr/share/locale/*", "/usr/share/doc/*")

# The agent is process 1, and powers off on this signal, as BusyBox's init does.
_POWER_OFF = "#!/bin/sh\nkill -USR2 1\n"
_FILES = {
    "etc/hostname": ("sandlot\n", 0o644),
    "etc/hosts": (
        "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\tsandlot\n",
        0o644,
    ),
    "etc/resolv.conf": (f"nameserver {HOST_ADDRESS}\n", 0o644),
    "etc/machine-id": ("", 0o444),
    "etc/sudoers.d/user": (
        "Defaults !fqdn\n"
        'Defaults env_keep += "SSL_CERT_FILE *_CA_BUNDLE PIP_CERT NODE_EXTRA_CA_CERTS"\n'
        "user ALL=(ALL:ALL) NOPASSWD: ALL\n",
        0o440,
    ),
    "etc/pip.conf": (
        "[global]\nbreak-system-packages = true\ndisable-pip-version-check = true\n",
        0o644,
    ),
    **{f"usr/sbin/{name}": (_POWER_OFF, 0o755) for name in ("poweroff", "halt", "reboot")},
}

# All are listed, since a newer host's defaults include some that the guest's tools lack.
EXT4_FEATURES = (
    "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,"
    "sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"
)


class Contents(Struct, frozen=True, kw_only=True):
    suite: str = SUITE
    packages: tuple[str, ...]
    user_groups: tuple[str, ...] = ()
    files: Mapping[str, tuple[str, int]] = {}
    """The text and the mode of each file to add, by its path."""

    @property
    def packages_recipe(self) -> str:
        return repr((1, self.suite, self.packages, self.user_groups, _LEFT_OUT))

    @property
    def disk_recipe(self) -> str:
        return repr((1, self.packages_recipe, _FILES, self.files))


def install_packages(
    target: Path,
    contents: Contents,
    architecture: Architecture,
    mirror: str | None,
    progress: Progress,
    launcher: Sequence[str],
) -> None:
    tree = target / "tree"
    bootstrap(
        tree,
        variant="minbase",
        packages=contents.packages,
        architecture=architecture,
        mirror=mirror,
        progress=progress,
        options=[
            *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT),
            "--dpkgopt=path-include=/usr/share/doc/*/copyright",
        ],
        launcher=launcher,
        suite=contents.suite,
    )
    add_user = ("useradd", "--create-home", "--uid=1000", "--shell=/bin/bash", "user")
    run([*launcher, "chroot", tree, *add_user, "--groups", ",".join(contents.user_groups)])
    # With a locale archive, a program opens one file instead of twelve. That saves an eighth of a
    # shell's start.
    run([*launcher, "chroot", tree, "localedef", "--add-to-archive", "/usr/lib/locale/C.utf8"])
    sources = tree / "etc/apt/sources.list"
    sources.write_text(re.sub(r"://[^/\s]*@", "://", sources.read_text()))
    run([*_TAR, "--create", "--file", target / _ARCHIVE, "--directory", tree, "."])
    shutil.rmtree(tree)


def write_disk(target: Path, contents: Contents, packages: Path, size_mib: int) -> None:
    """`packages` is the folder that `install_packages` filled."""
    tree = target / "tree"
    tree.mkdir()
    run([*_TAR, "--extract", "--file", packages / _ARCHIVE, "--directory", tree])
    for name, (text, mode) in {**_FILES, **contents.files}.items():
        path = tree / name
        run(["mkdir", "--parents", path.parent])
        # The host's resolv.conf may have been copied as a symlink, which must not be followed.
        path.unlink(missing_ok=True)
        path.write_text(text)
        path.chmod(mode)
    run(filesystem_command(tree, target / ROOTFS, size_mib))
    shutil.rmtree(tree)


def filesystem_command(tree: Path, disk: Path, size_mib: int) -> list[str | Path]:
    return [
        *("mkfs.ext4", "-q", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0"),
        *("-O", EXT4_FEATURES),
        *("-E", "lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0"),
        *("-d", tree, disk, f"{size_mib}M"),
    ]
