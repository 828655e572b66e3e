"""Finds the registry that a build's login is for, so that no other gets the password."""

import re
from collections.abc import Iterable, Mapping
from string import Template

from sandlot_shared.domain.images import parse_image

FROM = re.compile(r"^[ \t]*FROM\s+(?:--\S+\s+)*(\S+)", re.IGNORECASE | re.MULTILINE)
_FLAGS = re.compile(r"^[ \t]*(?:COPY|RUN)((?:[\s\\]+--[^\s\\]+)+)", re.IGNORECASE | re.MULTILINE)
_FROM_FLAG = re.compile(r"\bfrom=[\"']?([^\s,\"']+)")
_ARG = re.compile(r"^[ \t]*ARG\s+(\w+)=(\S*)", re.IGNORECASE | re.MULTILINE)


def images_in(dockerfile: str, arguments: Mapping[str, str]) -> list[str]:
    """What each FROM, `--from` and mount names, as far as one can tell without BuildKit."""
    text = dockerfile.removeprefix("\ufeff")
    values = {name: value.strip("\"'") for name, value in _ARG.findall(text)[::-1]}
    # The limit keeps variables from blowing a name up. No name is that long.
    values = {name: value[:400] for name, value in {**values, **arguments}.items()}
    names = dict.fromkeys(FROM.findall(text) + _FROM_FLAG.findall(" ".join(_FLAGS.findall(text))))
    return [Template(name[:400]).safe_substitute(values) for name in list(names)[:256]]


def only_registry(images: Iterable[str]) -> str | None:
    """None if the images have several registries, or if that of one is in doubt."""
    # A plain word is a stage, a built-in template or one of Docker's public images.
    registries = {registry_of(name) for name in images if "/" in name or "$" in name}
    return (registries.pop() or None) if len(registries) == 1 else None


def registry_of(name: str) -> str:
    try:
        return parse_image(name).registry
    except ValueError:
        return ""
