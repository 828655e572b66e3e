"""Finds the API's address and key."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from sandlot.errors import ConfigurationError


@dataclass(frozen=True)
class Connection:
    url: str
    api_key: str = field(repr=False)
    ca_file: str | None = None
    """Certificates to trust beside the usual roots."""


class _LocalStack(msgspec.Struct):
    url: str
    api_key: str
    ca_file: str | None = None


def local_stack_file() -> Path:
    """Where `sandlot up` tells its caller's CLI and SDK how to reach the local stack."""
    config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config_home) / "sandlot" / "local.json"


def find_connection(url: str | None = None, api_key: str | None = None) -> Connection:
    """Arguments come first, then the environment, then the local stack.

    A key that is stored beside an address is never sent to another address.
    """
    env_url = _normalized(os.environ.get("SANDLOT_URL"))
    url = _normalized(url) or env_url
    if not api_key and env_url in (None, url):
        api_key = os.environ.get("SANDLOT_API_KEY")
    if not (url and api_key) and (local := _read_local_stack()):
        local_url = _normalized(local.url)
        url = url or local_url
        if not api_key and url == local_url:
            api_key = local.api_key
    if not url:
        raise ConfigurationError(
            "no Sandlot found: run `sandlot up --detach`, or set SANDLOT_URL and SANDLOT_API_KEY"
        )
    if not api_key:
        raise ConfigurationError(f"no API key for {url}: set SANDLOT_API_KEY, or pass api_key")
    api_key = api_key.strip()
    if not (api_key and api_key.isascii() and api_key.isprintable()):
        raise ConfigurationError("the API key holds characters that no key has")
    return Connection(url, api_key, _ca_file_for(url))


def _ca_file_for(url: str) -> str | None:
    if not url.lower().startswith("https:"):
        return None
    if given := os.environ.get("SANDLOT_CA_FILE"):
        return given
    # The caller may need nothing from the local stack, so a damaged file is no error here.
    with suppress(ConfigurationError):
        if (local := _read_local_stack()) and _normalized(local.url) == url:
            return local.ca_file
    return None


def _read_local_stack() -> _LocalStack | None:
    path = local_stack_file()
    try:
        return msgspec.json.decode(path.read_bytes(), type=_LocalStack)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ConfigurationError(f"cannot read {path} ({error}): run `sandlot up` again") from error


def _normalized(url: str | None) -> str | None:
    if not url:
        return None
    url = url.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        usable = usable and "@" not in parts.path + parts.query + parts.fragment
    except ValueError:
        usable = False
    if not usable:
        # Do not print the URL: it may hold a password, or be the API key in the wrong variable.
        raise ConfigurationError("the URL is not an address like https://HOST or http://HOST:PORT")
    # Strip any user and password. They are never sent, and error messages print the URL.
    return url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)
