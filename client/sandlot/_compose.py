"""Finds the Compose file of a folder that is to be built. All of it blocks."""

import os
from pathlib import Path

from sandlot._context import dockerfile_in
from sandlot._local_files import LocalPath
from sandlot.errors import invalid_request

_DEFAULT_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")


def is_project(folder: LocalPath) -> bool:
    """Whether it has a Compose file under a default name, and no Dockerfile."""
    has_file = any(Path(folder, name).is_file() for name in _DEFAULT_NAMES)
    return has_file and not dockerfile_in(folder).exists()


def locate(folder: LocalPath | None, compose: LocalPath) -> tuple[Path, str]:
    """The folder to upload, and the path in it. `compose` starts at that folder, or else here."""
    if folder is None:
        given = Path(compose).absolute()
        folder, compose = given if given.is_dir() else given.parent, given
    path = next((each for each in (Path(folder, compose), Path(compose)) if each.exists()), None)
    if path is None:
        raise invalid_request(f"compose: there is no {os.fspath(compose)} in {os.fspath(folder)}")
    # A symlink keeps its own place, since the file's relative paths start there.
    root = Path(folder).resolve()
    place = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if not (place.is_relative_to(root) and place.resolve().is_relative_to(root)):
        raise invalid_request(f"compose: {path} is outside {root}, which is all that is uploaded")
    return root, place.relative_to(root).as_posix()
