"""Finds the API's addresses and key."""

import os
from collections.abc import Sequence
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
    fallbacks: tuple[str, ...] = ()
    """The addresses to try, in order, when `url` fails."""

    @property
    def urls(self) -> tuple[str, ...]:
        return self.url, *self.fallbacks


class _LocalStack(msgspec.Struct):
    url: str
    api_key: str
    ca_file: str | None = None


def local_stack_file() -> Path:
    """Where `sandlot up` tells its caller's CLI and SDK how to reach the local stack."""
    config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config_home) / "sandlot" / "local.json"


def find_connection(
    url: str | Sequence[str] | None = None, api_key: str | None = None
) -> Connection:
    """Arguments come first, then the environment, then the local stack.

    A key that is stored beside some addresses is never sent to another address.
    """
    env_urls = _each_of(os.environ.get("SANDLOT_URL"))
    urls = _each_of(url) or env_urls
    if not api_key and (not env_urls or set(urls) <= set(env_urls)):
        api_key = os.environ.get("SANDLOT_API_KEY")
    if not (urls and api_key) and (local := _read_local_stack()):
        local_urls = _each_of(local.url)
        urls = urls or local_urls
        if not api_key and urls == local_urls:
            api_key = local.api_key
    if not urls:
        raise ConfigurationError(
            "no Sandlot found: run `sandlot up --detach`, or set SANDLOT_URL and SANDLOT_API_KEY"
        )
    if not api_key:
        shown = ", ".join(urls)
        raise ConfigurationError(f"no API key for {shown}: set SANDLOT_API_KEY, or pass api_key")
    api_key = api_key.strip()
    if not (api_key and api_key.isascii() and api_key.isprintable()):
        raise ConfigurationError("the API key holds characters that no key has")
    ca_file = next(filter(None, map(_ca_file_for, urls)), None)
    return Connection(urls[0], api_key, ca_file, urls[1:])


def _each_of(urls: str | Sequence[str] | None) -> tuple[str, ...]:
    """A string may hold several, with commas between."""
    given = urls.split(",") if isinstance(urls, str) else urls or ()
    found = tuple(dict.fromkeys(_normalized(each) for each in given if each.strip()))
    if not found and urls not in (None, ""):
        raise _bad_url()
    return found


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


def _normalized(url: str) -> str:
    url = url.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        usable = usable and "@" not in parts.path + parts.query + parts.fragment
    except ValueError:
        usable = False
    if not usable:
        raise _bad_url()
    # Strip any user and password. They are never sent, and error messages print the URL.
    return url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)


def _bad_url() -> ConfigurationError:
    """It leaves the URL out, which may hold a password, or be the API key in the wrong variable."""
    return ConfigurationError("the URL is not an address like https://HOST or http://HOST:PORT")
