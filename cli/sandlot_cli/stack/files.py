"""Files and folders that have their final owner and mode from the moment that they exist."""

import os
import tempfile
from pathlib import Path

from sandlot_cli.stack.processes import Identity


def make_folder(path: Path, mode: int = 0o700, owner: Identity | None = None) -> Path:
    path.mkdir(mode, parents=True, exist_ok=True)
    if owner:
        os.chown(path, owner.uid, owner.gid)
    path.chmod(mode)
    return path


def write_file(
    path: Path, content: str | bytes, mode: int = 0o600, owner: Identity | None = None
) -> Path:
    """A reader, or a crash, finds the old content or the new and never a part."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            if owner:
                os.fchown(descriptor, owner.uid, owner.gid)
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    return path
