"""Checks webhooks' URLs, and signs their requests as the Standard Webhooks specification says."""

import asyncio
import base64
import hmac
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network

import httpx

from sandlot_shared.domain.egress.addresses import blocked_reason, is_own_address, parse_ranges
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.runtime.settings import ControlSettings, SettingsError

_PREFIX = "whsec_"
_SETTING = "SANDLOT_WEBHOOK_PRIVATE_CIDRS"
# A separate thread pool, so that a tenant's slow DNS name never delays a lookup of the database's
# host.
_resolvers = ThreadPoolExecutor(32, "webhook-dns")


def new_secret() -> str:
    return _PREFIX + base64.b64encode(os.urandom(32)).decode()


def key_of(secret: str) -> bytes:
    with suppress(ValueError):
        key = base64.b64decode(secret.removeprefix(_PREFIX), validate=True)
        if secret.startswith(_PREFIX) and 24 <= len(key) <= 64:
            return key
    raise RequestError(
        Code.INVALID_REQUEST, f"secret: must be {_PREFIX} and 24 to 64 bytes in base64"
    )


def signed_headers(secret: str, event_id: str, unix_time: int, body: bytes) -> dict[str, str]:
    signature = hmac.digest(key_of(secret), f"{event_id}.{unix_time}.".encode() + body, "sha256")
    return {
        "webhook-id": event_id,
        "webhook-timestamp": str(unix_time),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


def allowed_private_ranges(settings: ControlSettings) -> list[IPv4Network]:
    try:
        return parse_ranges(settings.webhook_private_cidrs)
    except ValueError as error:
        raise SettingsError(f"{_SETTING}: {error}") from None


def parse_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text)
        has_place = url.host and ":" not in url.host and 0 <= (url.port or 0) < 2**16
        if url.scheme in ("http", "https") and has_place and not url.userinfo:
            return url
    why = "must be http:// or https://, with a name or an IPv4 address, and no user"
    raise RequestError(Code.INVALID_REQUEST, f"url: {why}")


def origin_of(url: str) -> str:
    """The scheme, host and port. The path and the query often hold a credential."""
    parsed = httpx.URL(url)
    return f"{parsed.scheme}://{parsed.netloc.decode()}"


async def destinations(url: httpx.URL, opened: Sequence[IPv4Network]) -> list[IPv4Address]:
    """Resolves the URL's host, or returns nothing if that fails.

    Raises `RequestError` if any address is blocked.
    """
    try:
        found = await asyncio.get_running_loop().run_in_executor(
            _resolvers, socket.getaddrinfo, url.raw_host, None, socket.AF_INET, socket.SOCK_STREAM
        )
    except (OSError, ValueError):
        return []
    addresses = list(dict.fromkeys(IPv4Address(each[4][0]) for each in found))
    for address in addresses:
        if why := blocked_reason(address, opened, is_own=is_own_address(address), setting=_SETTING):
            raise RequestError(Code.INVALID_REQUEST, f"url: {why}")
    return addresses
