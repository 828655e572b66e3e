"""The commands that set a region up, and renew its key."""

import os
from pathlib import Path

from sandlot_cli.admin.access import DataDir, with_store
from sandlot_cli.deploy import keyring
from sandlot_cli.errors import CliError
from sandlot_cli.stack.control import control_settings
from sandlot_cli.stack.files import write_file
from sandlot_shared import keys
from sandlot_shared.settings import ServiceSettings, SettingsError, load
from sandlot_shared.store import Store, rekeying, tenants

DATABASE_PATIENCE_S = 120


def region_of_environment() -> str:
    try:
        return load(ServiceSettings, {**os.environ, "SANDLOT_NATS_URL": "unused"}).region
    except SettingsError as error:
        raise CliError(str(error)) from None


def bootstrap(folder: Path, /, *, worker: str | None = None) -> None:
    """Write SANDLOT_REGION's keys and credentials into control/, nats/ and worker/ of a folder.

    It keeps encryption.key and account.seed where they exist, so it is safe to run again.

    Parameters
    ----------
    worker
        Also those of the worker of this id.
    """
    region, existing = region_of_environment(), dict[str, str]()
    for part in ("control", "nats"):
        found = (each for each in (folder / part).glob("*") if each.is_file())
        existing |= {each.name: each.read_text("utf-8-sig", "replace") for each in found}
    files = keyring.of_region(region, existing)
    parts = {
        "control": {name: files[name] for name in files if name not in keyring.NATS_FILES},
        "nats": {name: files[name] for name in keyring.NATS_FILES},
    }
    if worker:
        key = bytes.fromhex(files[keyring.KEY])
        parts["worker"] = keyring.of_worker(region, worker, key, files[keyring.SEED])
    # NATS's come first: a new seed that is written without them would pass for an old one.
    for part in sorted(parts, reverse=True):
        (folder / part).mkdir(0o755, parents=True, exist_ok=True)
        for name, text in parts[part].items():
            write_file(folder / part / name, text, 0o644 if part == "nats" else 0o600)
    print(f"Wrote the keys of the region {region}. Back up {folder / 'control' / keyring.KEY}.")


def migrate(*, data_dir: DataDir = None) -> None:
    """Wait for the database, bring its tables up to date, and add the tenant `default`."""
    with_store(
        data_dir, lambda s: tenants.ensure_tenant(s, tenants.FIRST_TENANT), DATABASE_PATIENCE_S
    )
    print("The database is up to date.")


def rotate_key(new_key_file: Path, /, *, data_dir: DataDir = None) -> None:
    """Encrypt the database's secrets with the key in this file.

    Make it with `openssl rand -hex 32`, and store it safely. Then suspend every sandbox,
    and stop the apis and the schedulers.
    """

    async def change(store: Store) -> int:
        old = keys.read_key(control_settings(data_dir).encryption_key_file)
        return await rekeying.reseal(store, old, keys.read_key(new_key_file))

    count = with_store(data_dir, change)
    print(f"Values encrypted anew: {count}. Put the new key in the place of the old one.")
