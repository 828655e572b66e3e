"""Which files of a folder its `.dockerignore` leaves out of a build."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from sandlot._local_files import LocalPath, read_typed_text

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_TOKEN = re.compile(r"\*\*/?|\[[^]]+\]|\\.|.", re.DOTALL)


def ignored_in(folder: LocalPath) -> Callable[[str, bool], bool]:
    """The result takes a path from the folder, and whether that is a folder itself."""
    file = Path(folder, ".dockerignore")
    lines = map(str.strip, read_typed_text(file).splitlines()) if file.exists() else ()
    rules = [
        (_pattern(line.removeprefix("!").strip()), not line.startswith("!"))
        for line in lines
        if line and not line.startswith("#")
    ]
    has_exceptions = not all(ignores for _, ignores in rules)

    def is_ignored(path: str, is_folder: bool) -> bool:
        verdicts = [ignores for pattern, ignores in rules if pattern.fullmatch(path)]
        # Something in it may be wanted after all.
        return verdicts[-1:] == [True] and not (is_folder and has_exceptions)

    return is_ignored


def _pattern(text: str) -> re.Pattern[str]:
    def translated(token: re.Match[str]) -> str:
        if token[0] in _WILDCARDS:
            return _WILDCARDS[token[0]]
        return token[0] if re.fullmatch(r"\[\^?\w[\w-]*\]", token[0]) else re.escape(token[0][-1])

    return re.compile(
        _TOKEN.sub(translated, posixpath.normpath(text).lstrip("/")) + "(?:/.*)?", re.DOTALL
    )
