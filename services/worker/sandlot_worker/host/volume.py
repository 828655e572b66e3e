"""A folder whose files can be reflinked: as it is, or with a btrfs image mounted on it."""

import os
import tempfile
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_exponential

from sandlot_shared.files import reflink
from sandlot_worker.host.programs import HostError, run_program

# `loop` frees the device on unmount. `discard` gives deleted disks' space back to the host.
_MOUNT_OPTIONS = "loop,noatime,nodev,nosuid,noexec,discard=async"

_until_released = retry(
    retry=retry_if_exception_type(HostError),
    stop=stop_after_delay(20),
    wait=wait_exponential(0.01, max=0.5),
    reraise=True,
)


def mount_volume(folder: Path, image: Path, size_gib: int) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    if os.path.ismount(folder):
        return
    if not image.exists():
        if _can_reflink(folder):
            return
        _format(image, size_gib)
    run_program("mount", "-t", "btrfs", "-o", _MOUNT_OPTIONS, image, folder)


@_until_released
def unmount_volume(folder: Path, image: Path) -> None:
    """The kernel lets go of a dead VMM's files, and then of the loop device, a moment late."""
    if not image.exists():
        return
    if os.path.ismount(folder):
        run_program("umount", folder)
    devices = run_program("losetup", "--noheadings", "--output=NAME", "--associated", image)
    if devices.strip():
        raise HostError(f"{devices.strip()} still holds {image}")


def _can_reflink(folder: Path) -> bool:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        original = Path(scratch, "original")
        original.write_bytes(bytes(4096))
        try:
            reflink(original, Path(scratch, "copy"))
        except OSError:
            return False
    return True


def _format(image: Path, size_gib: int) -> None:
    draft = image.with_suffix(".draft")
    with draft.open("wb") as file:
        file.truncate(size_gib * 1024**3)
    run_program("mkfs.btrfs", "--quiet", "--metadata=single", draft)
    draft.rename(image)
