"""Reads a Dockerfile, and packs the folder that it builds from. All of it blocks."""

import os
import tarfile
from pathlib import Path
from typing import IO

from e2b_dockerfile_utils import PatternMatcher

from sandlot._local_files import LocalPath, read_text_file
from sandlot.errors import invalid_request

_KEPT_ATTRIBUTES = ("user.", "security.capability")


def dockerfile_in(folder: LocalPath) -> Path:
    usual, lower_case = Path(folder, "Dockerfile"), Path(folder, "dockerfile")
    return lower_case if lower_case.is_file() and not usual.exists() else usual


def read_dockerfile(path: LocalPath) -> str:
    """Refuses another encoding, whose letters BuildKit would replace in silence."""
    if "\0" in (text := read_text_file(path)):
        raise invalid_request(f"{path} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    try:
        read_text_file(path, errors="strict")
    except UnicodeDecodeError:
        for number, line in enumerate(text.splitlines(), 1):
            # A comment does no harm, unless it may be a part of a here-document.
            if "\ufffd" in line and ("<<" in text or not line.lstrip().startswith("#")):
                why = "is not UTF-8, but perhaps Latin-1; save the file as UTF-8"
                raise invalid_request(f"line {number} of {path} {why}") from None
    return text


def pack(folder: LocalPath, dockerfile: LocalPath, target: IO[bytes]) -> None:
    """Leaves out what the ignore file names, and sockets and devices."""
    matcher = _matcher(folder, dockerfile)
    # An ignored folder is packed only once a `!` pattern brings back something in it.
    held_back: list[str] = []

    def walk(parent: str) -> None:
        for entry in sorted(os.scandir(Path(folder, parent)), key=lambda each: each.name):
            name, is_folder = parent + entry.name, entry.is_dir(follow_symlinks=False)
            # The patterns are UTF-8, whatever the locale takes file names for.
            text = os.fsencode(name).decode(errors="surrogateescape")
            if not matcher.matches(text):
                while held_back:
                    _add(archive, folder, held_back.pop(0))
                _add(archive, folder, name)
            elif is_folder and matcher.may_match_under(text):
                held_back.append(name)
            else:
                continue
            if is_folder:
                walk(f"{name}/")
                if held_back:
                    held_back.pop()

    with tarfile.open(fileobj=target, mode="w", encoding="utf-8") as archive:
        walk("")


def _matcher(folder: LocalPath, dockerfile: LocalPath) -> PatternMatcher:
    """As in Docker, `NAME.dockerignore` beside the Dockerfile replaces `.dockerignore`."""
    own = Path(f"{os.fspath(dockerfile)}.dockerignore")
    file = own if own.exists() else Path(folder, ".dockerignore")
    text = read_text_file(file) if file.exists() else ""
    patterns = [line for line in text.splitlines() if not line.startswith("#")]
    # A misread pattern would match nothing, and a private file would be uploaded.
    if {"\0", "\ufffd"} & set("".join(patterns)):
        raise invalid_request(f"{file} is not in UTF-8; save it as that")
    try:
        return PatternMatcher(patterns, backslash_is_separator=os.sep == "\\")
    except ValueError as error:
        raise invalid_request(f"{file}: {error}") from None


def _add(archive: tarfile.TarFile, folder: LocalPath, name: str) -> None:
    def with_attributes(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if member.ischr() or member.isblk():
            return None
        if member.isreg() or member.isdir():
            member.pax_headers = _attributes(path)
        return member

    archive.add(path := Path(folder, name), name, recursive=False, filter=with_attributes)


def _attributes(path: Path) -> dict[str, str]:
    """Its extended attributes as tar's headers. Python can read them on Linux alone."""
    try:
        names = os.listxattr(path) if hasattr(os, "listxattr") else []
    except OSError:  # The file system has none.
        return {}
    return {
        f"SCHILY.xattr.{name}": os.getxattr(path, name).decode(errors="surrogateescape")
        for name in names
        if name.startswith(_KEPT_ATTRIBUTES)
    }
