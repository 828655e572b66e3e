"""Runs another architecture's programs during a build, with nothing registered on the host."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sandlot_worker.microvm.architectures import Architecture, host_architecture
from sandlot_worker.microvm.guest_image.tools import ImageBuildError, Progress, bootstrap, run

_EMULATOR = "emulator"
# Unpacked only: installing it would register its emulators for the whole host.
_PACKAGE = "qemu-user-static"
_BINFMT = "/proc/sys/fs/binfmt_misc"
_EVERY_ID = f"0 0 {2**32 - 1}"

RECIPE = repr((1, _PACKAGE))


def build_emulator(
    target: Path, architecture: Architecture, mirror: str | None, progress: Progress
) -> None:
    tree = target / "tree"
    bootstrap(
        tree,
        variant="extract",
        packages=(_PACKAGE,),
        architecture=host_architecture(),
        mirror=mirror,
        progress=progress,
    )
    (tree / f"usr/bin/qemu-{architecture.name}-static").rename(target / _EMULATOR)
    shutil.rmtree(tree)


@contextmanager
def emulating(architecture: Architecture, entry: Path) -> Iterator[Sequence[str]]:
    """Yields a command prefix under which that architecture's programs can run."""
    # cat keeps the namespaces alive until its input closes, even if we are killed.
    with subprocess.Popen(
        ["unshare", "--user", "--mount", "sh", "-c", "echo; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        assert holder.stdout is not None
        if not holder.stdout.readline():
            raise ImageBuildError("another architecture's guest needs user namespaces")
        process = Path(f"/proc/{holder.pid}")
        for name in ("uid_map", "gid_map"):
            (process / name).write_text(_EVERY_ID)
        launcher = ("nsenter", f"--target={holder.pid}", "--user", "--mount")
        try:
            run([*launcher, "mount", "-t", "binfmt_misc", "binfmt_misc", _BINFMT])
        except ImageBuildError as error:
            raise ImageBuildError(
                f"another architecture's guest needs Linux 6.7 or later, with binfmt_misc: {error}"
            ) from None
        Path(f"{process}/root{_BINFMT}/register").write_text(_rule(architecture, entry / _EMULATOR))
        yield launcher


def _rule(architecture: Architecture, emulator: Path) -> str:
    """Matches a 64-bit, little-endian ELF program. With F, a chroot needs no copy of `emulator`."""
    magic = b"\x7fELF\x02\x01" + bytes(12) + architecture.elf_machine.to_bytes(2, "little")
    mask = b"\xff" * 6 + bytes(12) + b"\xff" * 2
    escaped = ("".join(f"\\x{byte:02x}" for byte in field) for field in (magic, mask))
    return "|".join(("", architecture.name, "M", "", *escaped, str(emulator), "F"))
