"""A file's metadata: the extended attributes under the prefix that E2B's agent uses."""

import os
from contextlib import suppress

_PREFIX = b"user.e2b."


def read_metadata(file: bytes | int) -> dict[bytes, bytes]:
    """Empty for a dangling link, and where the file system has no such attributes."""
    found = {}
    with suppress(OSError):
        for name in map(os.fsencode, os.listxattr(file)):
            if name.startswith(_PREFIX):
                found[name.removeprefix(_PREFIX)] = os.getxattr(file, name)
    return found


def replace_metadata(fd: int, metadata: dict[bytes, bytes]) -> None:
    """Leaves equal metadata alone, because watchers see each change."""
    if (old := read_metadata(fd)) != metadata:
        # The old goes first, since both together may not fit.
        for key in old:
            os.removexattr(fd, _PREFIX + key)
        for key, value in metadata.items():
            os.setxattr(fd, _PREFIX + key, value)
