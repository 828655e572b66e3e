"""The datastore: a folder that supports reflinks, by itself or through a mounted btrfs image."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_exponential

from sandlot_shared.runtime.files import reflink
from sandlot_worker.microvm.host import filesystem
from sandlot_worker.microvm.host.programs import HostError, run_program

# `loop` frees the device on unmount. `discard` gives deleted disks' space back to the host.
_MOUNT_OPTIONS = "loop,noatime,nodev,nosuid,noexec,discard=async"
_FIRST_METADATA_BYTES = 8 * 1024**2

# The kernel releases a dead VMM's files, and then the loop device, after a short delay.
_until_released = retry(
    retry=retry_if_exception_type(HostError),
    stop=stop_after_delay(20),
    wait=wait_exponential(0.01, max=0.5),
    reraise=True,
)


def mount_datastore(folder: Path, image: Path, size_gib: int) -> None:
    """Creates, mounts and grows the image as needed. Safe to repeat.

    If a loop device still has the image, `mount` reuses it, so the image is never opened twice.
    """
    folder.mkdir(mode=0o700, exist_ok=True)
    if not os.path.ismount(folder):
        if not image.exists():
            if _can_reflink(folder):
                return
            _format(image, size_gib)
        run_program("mount", "-t", "btrfs", "-o", _MOUNT_OPTIONS, image, folder)
    if image.exists() and not filesystem.is_read_only(folder):
        _grow(folder, image, size_gib * 1024**3)
        _make_room_for_metadata(folder)


def unmount_datastore(folder: Path, image: Path) -> None:
    """Unmounts the datastore, also in mount namespaces that have copied the mount."""
    if not image.exists():
        return
    if os.path.ismount(folder):
        # Only the last unmount writes the file system out, and this may not be the last.
        with suppress(OSError):
            filesystem.commit(folder)
        _until_released(run_program)("umount", folder)
    # Removing a folder detaches what every other namespace has mounted on it.
    with suppress(OSError):
        folder.rmdir()
    # Another namespace may still have a file open there, or have mounted it elsewhere. The
    # loop device then stays until that ends, and `mount_datastore` reuses it meanwhile.
    with suppress(HostError):
        _require_no_device(image)


def _grow(folder: Path, image: Path, size_bytes: int) -> None:
    """Goes by the file system's size, so it also finishes a resize that a crash cut off."""
    if shutil.disk_usage(folder).total < size_bytes:
        os.truncate(image, max(size_bytes, image.stat().st_size))
        for device in _devices_of(image):
            run_program("losetup", "--set-capacity", device)
        run_program("btrfs", "filesystem", "resize", "max", folder)


def _make_room_for_metadata(folder: Path) -> None:
    """Enlarges the 8 MiB that mkfs allocates for metadata.

    Once data has claimed all other chunks, full metadata means that no file can be created, however
    much is free. A balance moves the metadata into a chunk of the usual size. It fails on a full
    datastore.
    """
    if filesystem.metadata_bytes(folder) <= _FIRST_METADATA_BYTES:
        with suppress(HostError):
            run_program("btrfs", "balance", "start", "-m", folder)


def _devices_of(image: Path) -> list[str]:
    return run_program("losetup", "--noheadings", "--output=NAME", "--associated", image).split()


@_until_released
def _require_no_device(image: Path) -> None:
    if devices := _devices_of(image):
        raise HostError(f"{devices[0]} still holds {image}")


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
        os.fchmod(file.fileno(), 0o600)
        file.truncate(size_gib * 1024**3)
    run_program("mkfs.btrfs", "--quiet", "--metadata=single", draft)
    draft.rename(image)
