"""One entry of a policy: a host, `*.suffix`, an address or a range, with an optional port."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Network
from typing import NamedTuple

import idna

WEB_PORTS = (80, 443)
LIST_MARK = "@"

Host = str | IPv4Address

_MAX_NAME_LENGTH = 253
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)


class BadEntry(ValueError):
    """An entry is malformed. The message is written for the person who typed it."""


class Entry(NamedTuple):
    hosts: str | IPv4Network
    port: int | None = None

    def __str__(self) -> str:
        hosts = str(self.hosts).removesuffix("/32")
        return hosts if self.port is None else f"{hosts}:{self.port}"


def parse_entry(text: str) -> Entry:
    text = text.strip()
    if url := _URL.fullmatch(text):
        scheme, text, rest = url.groups()
        if rest not in ("", "/"):
            raise BadEntry("has a path, but a policy knows only hosts and ports")
        if scheme.lower() not in ("http", "https") and ":" not in text:
            raise BadEntry(f"needs its port, as in {text}:22")
    if "@" in text:
        raise BadEntry("has a user's name in it; give the host alone")
    if _is_ipv6(text):
        raise BadEntry("is IPv6, which sandboxes do not have")
    hosts, colon, port = text.removesuffix("/").partition(":")
    if colon and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 2**16):
        raise BadEntry("has a port that is not a number from 1 to 65535")
    parse = _parse_range if re.fullmatch(r"[0-9.]+(/.*)?", hosts, re.DOTALL) else _parse_names
    return Entry(parse(hosts), int(port) if colon else None)


def parse_host(text: str) -> Host | None:
    """Parses a host as a guest names it in DNS, SNI or HTTP. Returns None if it is not valid."""
    if not text.isascii():
        return None
    name = text.lower().removesuffix(".")
    if name[-1:].isdigit():
        with suppress(ValueError):
            return IPv4Address(name)
    return name if len(name) <= _MAX_NAME_LENGTH and _NAME.fullmatch(name) else None


def _is_ipv6(text: str) -> bool:
    try:
        IPv6Network(text.removeprefix("[").partition("]")[0], strict=False)
    except ValueError:
        return False
    return True


def _parse_range(text: str) -> IPv4Network:
    try:
        network = IPv4Network(text.removesuffix("."), strict=False)
    except ValueError:
        raise BadEntry(
            "is not an address such as 192.0.2.1, nor a range such as 192.0.2.0/24"
        ) from None
    if str(network.network_address) != text.removesuffix(".").partition("/")[0]:
        raise BadEntry(f"is not the start of its range; did you mean {network}?")
    return network


def _parse_names(text: str) -> str:
    if not text:
        raise BadEntry("names no host")
    if text == "*":
        raise BadEntry("would match every host, which is what the mode `public` does")
    if "/" in text:
        raise BadEntry("has a path, but a policy knows only hosts and ports")
    if re.search(r"[\s,;]", text):
        raise BadEntry("has a space or a comma in it; give each host as an entry of its own")
    wildcard = "*." if text.startswith("*.") else ""
    text = text.removeprefix(wildcard)
    if "*" in text:
        raise BadEntry("can have a wildcard only as its first label, as in *.example.com")
    if text.startswith("."):
        raise BadEntry(f"begins with a dot; did you mean *{text}?")
    if not text.isascii():
        try:
            text = idna.encode(text, uts46=True).decode()
        except UnicodeError as error:
            raise BadEntry(f"is not a valid international name: {error}") from None
    name = parse_host(text)
    if not isinstance(name, str) or name.rpartition(".")[2].isdigit():
        raise BadEntry("is not a host's name: labels of 1 to 63 letters, digits and hyphens")
    return wildcard + name
