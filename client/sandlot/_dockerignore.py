"""Which files of a folder its `.dockerignore` leaves out of a build."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from sandlot._local_files import LocalPath, read_text_file

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_TOKEN = re.compile(r"\*\*/?|\[[^]]+\]|\\.|.", re.DOTALL)


def ignored_in(folder: LocalPath) -> Callable[[str, bool], bool]:
    """Returns a test that takes a relative path and whether that path is a folder."""
    file = Path(folder, ".dockerignore")
    lines = map(str.strip, read_text_file(file).splitlines()) if file.exists() else ()
    rules = [
        (_pattern(line.removeprefix("!").strip()), not line.startswith("!"))
        for line in lines
        if line and not line.startswith("#")
    ]
    has_exceptions = not all(ignores for _, ignores in rules)

    def is_ignored(path: str, is_folder: bool) -> bool:
        verdicts = [ignores for pattern, ignores in rules if pattern.fullmatch(path)]
        # With `!` rules, keep an ignored folder, since a file in it may be included again.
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
