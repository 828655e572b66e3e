"""Reads text files as editors save them, and replaces a local file atomically."""

import codecs
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

LocalPath = str | os.PathLike[str]

_OPEN_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/[^/]+)/fd/\d+")


def read_text_file(path: LocalPath, errors: str = "replace") -> str:
    """Reads UTF-8, with or without a byte-order mark, or UTF-16 with one."""
    data = Path(path).read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors)


def is_replaceable(path: LocalPath) -> bool:
    """False for what a rename must not replace: a device, a pipe, or /dev/stdout's file."""
    if _OPEN_DESCRIPTOR.fullmatch(os.path.abspath(path)):
        return False
    return os.path.isfile(path) or not os.path.exists(path)


@contextmanager
def replacing(path: LocalPath) -> Iterator[IO[bytes]]:
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".sandlot-{os.urandom(8).hex()}.part")
    mode = target.stat().st_mode & 0o777 if target.exists() else None
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode or 0o666)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with open(descriptor, "wb") as file:
            yield file
        if target.exists() and target.stat().st_nlink > 1:
            # A rename would leave its hard links with the old content.
            shutil.copyfile(draft, target)
            return
        if mode is not None:
            draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
