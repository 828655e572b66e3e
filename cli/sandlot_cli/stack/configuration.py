"""The operator's settings for `up`, checked before anything is changed."""

import os
from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

from sandlot_cli.errors import CliError
from sandlot_cli.stack.state.runtime import TlsFiles
from sandlot_shared.protocol.webhooks import allowed_private_ranges
from sandlot_shared.runtime import settings
from sandlot_shared.runtime.settings import (
    ApiSettings,
    HostSettings,
    SchedulerSettings,
    SnapshotterSettings,
    WorkerSettings,
)
from sandlot_snapshotter.location import store_location

_MAX_PORT = 65535
# Placeholders for the settings that the launcher fills in later, so the rest can be checked now.
_FILLED_LATER = dict.fromkeys(
    (
        "SANDLOT_NATS_URL",
        "SANDLOT_DATABASE_URL",
        "SANDLOT_ENCRYPTION_KEY_FILE",
        "SANDLOT_WORKER_ID",
        "SANDLOT_WORKER_KEY_FILE",
    ),
    "later",
)


class ExternalSettings(Struct, kw_only=True, frozen=True):
    """The servers and keys that the operator supplies.

    The launcher creates those that are unset.
    """

    database_url: str | None = None
    nats_url: str | None = None
    nats_credentials_file: str | None = None
    nats_tenants_credentials_file: str | None = None
    nats_account_seed_file: str | None = None
    encryption_key_file: str | None = None
    peer_key_file: str | None = None
    worker_id: str | None = None
    tls_cert_file: str | None = None
    tls_key_file: str | None = None
    tls_ca_file: str | None = None

    @property
    def tls(self) -> TlsFiles | None:
        paths = self.tls_cert_file, self.tls_key_file, self.tls_ca_file
        return TlsFiles(*paths) if any(paths) else None


class Leaf(Struct, frozen=True):
    """The leaf node link between one region's private NATS and the others on this machine."""

    domain: str
    port: int
    hub_credentials: str | None = None
    """If None, this server is the hub, and listens on the port."""


class Configuration(Struct, kw_only=True, frozen=True):
    environ: dict[str, str]
    region: str
    listen: tuple[str, int]
    host: HostSettings
    external: ExternalSettings
    leaf: Leaf | None = None
    api_key: str | None = None
    """The first region's API key, which the other regions use instead of issuing their own."""
    discards_secrets: bool = False
    """Set by --discard-secrets, when the database's encryption key is lost for good."""


def configure(
    data_dir: Path,
    listen: str | None = None,
    pool: int | None = None,
    vmm: str | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Configuration:
    chosen = {name: value for name, value in environ.items() if value}
    chosen["SANDLOT_DATA_DIR"] = str(data_dir)
    # Make paths absolute, because the services run in another working directory.
    for name, value in chosen.items():
        if name.startswith(("SANDLOT_", "AWS_")) and name.endswith(("_DIR", "_FILE")):
            chosen[name] = os.path.abspath(value)
    if pool is not None:
        if pool < 0:
            raise CliError("--pool must be 0 or more")
        chosen["SANDLOT_POOL_SIZE"] = str(pool)
    if vmm is not None:
        chosen["SANDLOT_VMM"] = vmm
    if listen is not None:
        chosen["SANDLOT_LISTEN"] = listen
    address = _address(chosen.get("SANDLOT_LISTEN", settings.DEFAULT_LISTEN))
    is_private = _is_private(address[0], chosen)
    chosen.setdefault("SANDLOT_ALLOW_EMULATION", "true" if is_private else "false")
    try:
        for kind in (SchedulerSettings, WorkerSettings):
            settings.load(kind, _FILLED_LATER | chosen)
        settings.pool_sizes(chosen.get("SANDLOT_TEMPLATE_POOLS", ""))
        api = settings.load(ApiSettings, _FILLED_LATER | chosen)
        allowed_private_ranges(api)
        snapshotter = settings.load(SnapshotterSettings, _FILLED_LATER | chosen)
        if snapshotter.store_url:
            chosen["SANDLOT_STORE_URL"] = str(store_location(snapshotter.store_url, str(data_dir)))
        configuration = Configuration(
            environ=chosen,
            region=api.region,
            listen=address,
            host=settings.load(HostSettings, chosen),
            external=settings.load(ExternalSettings, chosen),
        )
    except settings.SettingsError as error:
        raise CliError(str(error)) from None
    _check_nats(configuration.external)
    return configuration


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) <= _MAX_PORT):
        raise CliError(f"cannot listen on {text!r}: --listen and SANDLOT_LISTEN take HOST:PORT")
    return settings.split_address(text)


def _is_private(api_host: str, chosen: Mapping[str, str]) -> bool:
    """Whether the stack neither listens beyond loopback nor shares a bus with other hosts."""
    worker_listen = chosen.get("SANDLOT_WORKER_LISTEN", "localhost:0")
    hosts = [api_host, worker_listen.rpartition(":")[0].strip("[]")]
    try:
        if nats_url := chosen.get("SANDLOT_NATS_URL"):
            hosts += [urlsplit(each.strip()).hostname or "" for each in nats_url.split(",")]
        return all(host == "localhost" or ip_address(host).is_loopback for host in hosts)
    except ValueError:
        return False


def _check_nats(external: ExternalSettings) -> None:
    names = "SANDLOT_NATS_CREDENTIALS_FILE", "SANDLOT_NATS_ACCOUNT_SEED_FILE"
    if external.nats_credentials_file and external.nats_account_seed_file:
        raise CliError(f"set {' or '.join(names)}, not both")
    if (
        external.nats_credentials_file or external.nats_account_seed_file
    ) and not external.nats_url:
        raise CliError(f"{' and '.join(names)} are for an outside server; set SANDLOT_NATS_URL")
