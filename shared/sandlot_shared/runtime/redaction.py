"""Keeps the credentials of a URL out of messages and logs."""

import re

# Matches up to the last @, because a password that is not percent-encoded may hold any character.
# The @ before an image's digest does not count.
_AFTER_SCHEME = re.compile(r"""(?<=://)[^\s"\\]{1,1024}@(?!sha256:)""")
_USER = re.compile(r"\A(\w+://)?.*@(?!sha256:)", re.DOTALL)


def redact_urls(text: str) -> str:
    """Hides the credentials of every URL in the text. A line of JSON stays valid."""
    return _AFTER_SCHEME.sub("***@", text) if "@" in text else text


def redact_address(address: str) -> str:
    """Hides the credentials of one URL, host or image name, which may lack a scheme."""
    return _USER.sub(r"\1***@", address)
