"""Prepares a Dockerfile's text for BuildKit, without a change to its line numbers."""

import re

NEWEST_SYNTAX = "docker/dockerfile:1"

_DIRECTIVES = re.compile(r"(?:[ \t]*#[ \t]*(?:syntax|escape|check)[ \t]*=.*\n)*", re.IGNORECASE)
# Debian's BuildKit has version 1.7 of the syntax built in. Any other is an image, to be fetched.
_BUILT_IN_SYNTAX = re.compile(
    r"^[ \t]*#[ \t]*syntax[ \t]*=[ \t]*(?:docker\.io/)?docker/dockerfile"
    r"(?::(?:latest|1(?:\.[0-7](?:\.\d+)?)?))?(?:@sha256:\w+)?[ \t]*\n",
    re.IGNORECASE | re.MULTILINE,
)
_NEWER_FLAG = re.compile(r"unknown flag: |unexpected key '")
# Version 1.7 ignores a mode that is not octal, such as `+x`, and says nothing.
_NEWER_CHMOD = re.compile(
    r"^[ \t]*(?:ONBUILD[ \t]+)?(?:COPY|ADD)(?:[\s\\]+--[^\s\\]+)*?"
    r"[\s\\]+--chmod=(?![\"']?[0-7]+\b)",
    re.IGNORECASE | re.MULTILINE,
)


def prepared(text: str) -> str:
    """Also drops a `# syntax=` line for which the built-in syntax can stand in."""
    # BuildKit keeps the carriage returns in a here-document, where they would break a script.
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if "\n" not in text:
        text = text.replace("\r", "\n")
    head = _directives(text)
    directives, count = _BUILT_IN_SYNTAX.subn("", head)
    # A comment ends the directives, so it must come after those that stay.
    return directives + "#\n" * count + text[len(head) :]


def needs_newest_syntax(text: str, error: str = "") -> bool:
    """Whether a prepared text would get the built-in syntax, and uses something that this lacks."""
    names_its_own = re.search(r"(?im)^[ \t]*#[ \t]*syntax", _directives(text))
    return not names_its_own and bool(_NEWER_FLAG.search(error) or _NEWER_CHMOD.search(text))


def _directives(text: str) -> str:
    found = _DIRECTIVES.match(text)
    return found[0] if found else ""
