"""Prepares a Dockerfile's text for BuildKit, and finds in it what BuildKit does not tell."""

import re
from collections.abc import Mapping

from sandlot_shared.domain.built_ins import built_in_name
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.registry_logins import images_in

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
    """Drops a `# syntax=` line for which the built-in syntax can stand in. Line numbers stay."""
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


def built_in_meant(image: str, text: str, arguments: Mapping[str, str]) -> str | None:
    """BuildKit asks for the template `docker` and the image `docker:latest` by one full name."""
    name = image.removeprefix("docker.io/library/").removesuffix(":latest")
    if not (built_in := built_in_name(name)):
        return None
    spelling = rf"(?:(?:index\.)?docker\.io/)?(?:library/)?{name}(?::(?:\$\{{\w+:?-)?latest\}}?)?"
    written = {each for each in images_in(text, arguments) if re.fullmatch(spelling, each)}
    if written <= {name}:
        return built_in
    if name in written and not re.search(rf"(?i)\sAS[ \t]+{name}(?!\S)", text):
        why = f"it uses both the template {name} and the image {name}:latest"
        raise Failed(Cause.BUILD_FAILED, f"{why}; give the image another tag")
    return None


def _directives(text: str) -> str:
    found = _DIRECTIVES.match(text)
    return found[0] if found else ""
