"""The commands that set a region up, and renew its key."""

import os
from pathlib import Path

from sandlot_cli.admin.access import DataDir, control_settings, with_store
from sandlot_cli.deploy import keyring
from sandlot_cli.errors import CliError
from sandlot_cli.output import print_table
from sandlot_cli.stack.host.files import write_file
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.files import restrict
from sandlot_shared.runtime.settings import ServiceSettings, SettingsError, load
from sandlot_shared.store import Store
from sandlot_shared.store.config import rekeying, tenants
from sandlot_shared.store.state import clear_layers, workers

DATABASE_TIMEOUT_S = 120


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
    files = keyring.region_files(region, existing)
    parts = {
        "control": {name: files[name] for name in files if name not in keyring.NATS_FILES},
        "nats": {name: files[name] for name in keyring.NATS_FILES},
    }
    if worker:
        key = bytes.fromhex(files[keyring.KEY])
        parts["worker"] = keyring.worker_files(region, worker, key, files[keyring.SEED])
    # Write the NATS files first. If a crash left a new seed without them, the next run would take
    # the seed for an old one and keep a trust.conf that does not match it.
    for part in sorted(parts, reverse=True):
        (folder / part).mkdir(0o755, parents=True, exist_ok=True)
        restrict(folder / part, 0o755)
        for name, text in parts[part].items():
            write_file(folder / part / name, text, 0o644 if part == "nats" else 0o600)
    print(f"Wrote the keys of the region {region}. Back up {folder / 'control' / keyring.KEY}.")


def migrate(*, data_dir: DataDir = None) -> None:
    """Wait for the database, bring its tables up to date, and add the tenant `default`."""

    async def prepare(store: Store) -> None:
        path = control_settings(data_dir).encryption_key_file
        await rekeying.check_key(store, keys.read_key(path), path)
        await tenants.ensure_tenant(store, tenants.FIRST_TENANT)

    with_store(data_dir, prepare, DATABASE_TIMEOUT_S)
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


def discard_secrets(*, data_dir: DataDir = None) -> None:
    """Go on with the present encryption key, after the database's own was lost for good.

    Erases what only the lost key could open: sandboxes' variables, tenants' secrets,
    webhooks, and the data keys, without which no stored snapshot, template or suspended sandbox
    opens. For a stack that `sandlot up` starts, run `sandlot up --discard-secrets`.
    """

    async def discard(store: Store) -> list[str]:
        key = keys.read_key(control_settings(data_dir).encryption_key_file)
        return await rekeying.discard_secrets(store, key)

    for holder in with_store(data_dir, discard):
        print(f"Erased the sealed values of {holder}.")
    print("The database now takes this key.")


def encryption_status(*, data_dir: DataDir = None) -> None:
    """Show the layers that an earlier release stored in clear, and that are not yet encrypted."""

    async def read(store: Store) -> tuple[list[clear_layers.Remainder], list[str]]:
        return await clear_layers.remainder(store), await workers.unable_to_encrypt(store)

    left, old_workers = with_store(data_dir, read)
    print(f"Layers left to encrypt: {sum(each.layers for each in left)}.")
    if old_workers:
        print(f"The encryption waits for an upgrade of these workers: {', '.join(old_workers)}.")
    if left:
        rows = [(each.tenant, each.family, str(each.layers), each.error or "") for each in left]
        print_table([("TENANT", "FAMILY", "LAYERS", "LAST ERROR"), *rows])
