"""Creates files and folders that have their final owner and mode from the start."""

import os
import tempfile
from pathlib import Path

from sandlot_cli.stack.host.processes import Identity


def make_folder(path: Path, mode: int = 0o700, owner: Identity | None = None) -> Path:
    path.mkdir(mode, parents=True, exist_ok=True)
    if owner:
        os.chown(path, owner.uid, owner.gid)
    path.chmod(mode)
    return path


def write_file(
    path: Path, content: str | bytes, mode: int = 0o600, owner: Identity | None = None
) -> Path:
    """Replaces the file atomically, so a reader or a crash sees the old content or the new."""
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
