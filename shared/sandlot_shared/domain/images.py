"""The name of an OCI image, as Docker reads it."""

import re
from typing import NamedTuple

from sandlot_shared.runtime.redaction import redact_address

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_LABEL = r"[a-zA-Z0-9-]+"
_NAME = re.compile(
    rf"(?:(?P<registry>(?:localhost|{_LABEL}(?:\.{_LABEL})+|{_LABEL}(?=:))(?::\d{{1,5}})?)/)?"
    rf"(?P<repository>{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


class ImageName(NamedTuple):
    registry: str
    """Empty for the one that Docker takes by default."""
    repository: str
    tag: str
    digest: str | None

    def __str__(self) -> str:
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{self.registry}/{self.repository}{version}".removeprefix("/")


def parse_image(text: str) -> ImageName:
    """Raises `ValueError`."""
    found = _NAME.fullmatch(text.strip().removeprefix("docker://")) if len(text) < 400 else None
    if found is None:
        shown = redact_address(text)[:100]
        raise ValueError(f"{shown!r} is not an image's name, such as python:3.12-slim")
    registry, repository = (found["registry"] or "").lower(), found["repository"]
    return ImageName(registry, repository, found["tag"] or "latest", found["digest"])
