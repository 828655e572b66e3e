"""The operator's settings for `up`, checked before anything is changed."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from sandlot_cli.errors import CliError
from sandlot_shared import settings
from sandlot_shared.settings import (
    ApiSettings,
    HostSettings,
    SchedulerSettings,
    SnapshotterSettings,
    WorkerSettings,
)
from sandlot_shared.webhooks import opened_ranges
from sandlot_snapshotter.location import store_location

_MAX_PORT = 65535
# Stand-ins for what the launcher fills in, so that the services' own checks can run now.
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


class Outside(Struct, kw_only=True, frozen=True):
    """What the operator brings. The launcher makes whatever is left out."""

    database_url: str | None = None
    nats_url: str | None = None
    nats_credentials_file: str | None = None
    nats_tenants_credentials_file: str | None = None
    nats_account_seed_file: str | None = None
    encryption_key_file: str | None = None
    peer_key_file: str | None = None
    worker_id: str | None = None


class Leaf(Struct, frozen=True):
    """How a region's private NATS is joined to the others on this machine."""

    domain: str
    port: int
    hub_credentials: str | None = None
    """Without them it is the hub, and listens on the port."""


class Configuration(Struct, kw_only=True, frozen=True):
    environ: dict[str, str]
    region: str
    listen: tuple[str, int]
    host: HostSettings
    outside: Outside
    leaf: Leaf | None = None
    api_key: str | None = None
    """Of another region, in place of one of its own."""


def configure(
    data_dir: Path,
    listen: str | None = None,
    pool: int | None = None,
    vmm: str | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Configuration:
    chosen = {name: value for name, value in environ.items() if value}
    chosen["SANDLOT_DATA_DIR"] = str(data_dir)
    # The services do not run in this folder.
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
    try:
        for kind in (SchedulerSettings, WorkerSettings):
            settings.load(kind, _FILLED_LATER | chosen)
        settings.pool_sizes(chosen.get("SANDLOT_TEMPLATE_POOLS", ""))
        api = settings.load(ApiSettings, _FILLED_LATER | chosen)
        opened_ranges(api)
        snapshotter = settings.load(SnapshotterSettings, _FILLED_LATER | chosen)
        if snapshotter.store_url:
            chosen["SANDLOT_STORE_URL"] = str(store_location(snapshotter.store_url, str(data_dir)))
        configuration = Configuration(
            environ=chosen,
            region=api.region,
            listen=address,
            host=settings.load(HostSettings, chosen),
            outside=settings.load(Outside, chosen),
        )
    except settings.SettingsError as error:
        raise CliError(str(error)) from None
    _check_nats(configuration.outside)
    return configuration


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) <= _MAX_PORT):
        raise CliError(f"cannot listen on {text!r}: --listen and SANDLOT_LISTEN take HOST:PORT")
    return settings.split_address(text)


def _check_nats(outside: Outside) -> None:
    names = "SANDLOT_NATS_CREDENTIALS_FILE", "SANDLOT_NATS_ACCOUNT_SEED_FILE"
    if outside.nats_credentials_file and outside.nats_account_seed_file:
        raise CliError(f"set {' or '.join(names)}, not both")
    if (outside.nats_credentials_file or outside.nats_account_seed_file) and not outside.nats_url:
        raise CliError(f"{' and '.join(names)} are for an outside server; set SANDLOT_NATS_URL")
