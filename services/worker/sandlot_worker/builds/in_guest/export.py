"""Writes overlayfs layers to a device as tar archives, and prints where each one ends.

The arguments are the device, and the layers' folders from the lowest up. `docker save` would drop
most extended attributes, and would write the image under these layers too.

A layer that removes something takes two archives. The first has only whiteouts, in OCI's form.
"""

import io
import os
import stat
import subprocess
import sys
from collections.abc import Iterator

_BLOCK_BYTES = 4096
_TAR = (
    *("tar", "--create", "--format=posix", "--pax-option=delete=atime,delete=ctime"),
    *("--numeric-owner", "--xattrs", "--xattrs-include=*", "--xattrs-exclude=trusted.overlay.*"),
    *("--blocking-factor=128", "--warning=no-file-ignored"),
    *("--no-recursion", "--null", "--files-from=-"),
)


def _walk(folder: bytes) -> Iterator[tuple[bytes, bool]]:
    """Yields each path, and whether that stands for the removal of what lower layers have there."""
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            if "trusted.overlay.opaque" in os.listxattr(entry.path):
                yield entry.path, True
            yield entry.path, False
            yield from _walk(entry.path)
        elif entry.is_symlink() or entry.is_file():
            yield entry.path, False
        else:
            status = entry.stat()
            yield entry.path, stat.S_ISCHR(status.st_mode) and not status.st_rdev


def _whiteouts(paths: list[bytes]) -> bytes:
    import tarfile  # Few layers need it, and an import is slow under emulation.

    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for folder, name in map(os.path.split, paths):
            archive.addfile(tarfile.TarInfo(os.fsdecode(folder + b"/.wh." + name)))
    return buffer.getvalue()


def _end_archive(device: io.BufferedWriter) -> None:
    device.flush()
    device.write(bytes(-os.lseek(device.fileno(), 0, os.SEEK_CUR) % _BLOCK_BYTES))
    device.flush()
    print(os.lseek(device.fileno(), 0, os.SEEK_CUR))


def main(device_path: str, *layers: str) -> None:
    with open(device_path, "wb") as device:
        for layer in layers:
            os.chdir(layer)
            entries = list(_walk(b"."))
            if removed := [path for path, is_removal in entries if is_removal]:
                device.write(_whiteouts(removed))
                _end_archive(device)
            if added := [path for path, is_removal in entries if not is_removal]:
                if subprocess.run(_TAR, input=b"\0".join(added), stdout=device).returncode:
                    sys.exit(1)
                _end_archive(device)
        os.fsync(device)


if __name__ == "__main__":
    main(*sys.argv[1:])
