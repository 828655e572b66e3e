"""Takes a backup of a running stack."""

import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from msgspec import Struct

from sandlot_cli.backup import dump
from sandlot_cli.backup.folder import FORMAT_VERSION, BackupFolder, Description
from sandlot_cli.backup.layers import LayerCopier, open_source
from sandlot_cli.errors import CliError
from sandlot_cli.output import size, warn
from sandlot_cli.stack.host.privileges import become_root, is_store_variable
from sandlot_cli.stack.progress import Progress
from sandlot_cli.stack.state import discovery
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import load
from sandlot_shared.store import OUTAGES, Store
from sandlot_shared.store.config import data_keys, rekeying, tenants
from sandlot_shared.store.log import history
from sandlot_shared.store.state import backups
from sandlot_shared.store.state.backups import Layers
from sandlot_snapshotter.location import store_location
from sandlot_snapshotter.object_store import ObjectStore, open_object_store
from sandlot_snapshotter.repository import check_database, recorded_database


class Source(Struct, kw_only=True, frozen=True):
    """The settings of the stack that is backed up."""

    data_dir: str
    database_url: str
    region: str = "local"
    encryption_key_file: str | None = None
    store_url: str | None = None


def find_source(data_dir: Path | None) -> Source:
    """The local stack, unless SANDLOT_DATABASE_URL names a database that is not its own."""
    folder, url = discovery.data_dir_in_use(data_dir), os.environ.get("SANDLOT_DATABASE_URL")
    environ: Mapping[str, str] = {**os.environ, "SANDLOT_DATA_DIR": str(folder)}
    if (runtime := Runtime(folder)).is_running():
        become_root()
        plan = {each.name: each.environ for each in runtime.plan()}
        own_url = plan.get("scheduler", {}).get("SANDLOT_DATABASE_URL")
        if own_url and (data_dir or url in (None, own_url)):
            # The bucket's client reads its settings from this process's environment.
            for name in filter(is_store_variable, list(os.environ)):
                del os.environ[name]
            os.environ.update(
                {k: v for k, v in plan["snapshotter"].items() if is_store_variable(k)}
            )
            environ = plan["scheduler"]
    if not environ.get("SANDLOT_DATABASE_URL"):
        raise CliError(
            f"no stack is running in {folder}; run `sandlot up --detach`, or set "
            "SANDLOT_DATABASE_URL, SANDLOT_ENCRYPTION_KEY_FILE and SANDLOT_STORE_URL"
        )
    return load(Source, environ)


class Backup:
    def __init__(
        self, source: Source, path: Path, with_layers: bool | None, with_key: bool | None
    ) -> None:
        data = DataFolder(Path(source.data_dir))
        self._source = source
        self._folder = BackupFolder(path)
        self._location = store_location(source.store_url, source.data_dir)
        for doomed in (data.path, self._location):
            if isinstance(doomed, Path) and path.is_relative_to(doomed.resolve()):
                raise CliError(f"{path} would be lost with {doomed}; choose a folder outside it")
        self._key_file = source.encryption_key_file or str(data.encryption_key)
        self._key = keys.read_key(self._key_file)
        # By default the backup holds all that the loss of this machine's disk would take.
        is_key_in_data = data.encryption_key.exists() and (
            keys.read_key(data.encryption_key) == self._key
        )
        self._with_key = is_key_in_data if with_key is None else with_key
        self._with_layers = isinstance(self._location, Path) if with_layers is None else with_layers
        self._progress = Progress()

    async def run(self, store: Store) -> None:
        dump.program("pg_dump")
        await rekeying.require_key(store, self._key, self._key_file)
        objects = open_source(self._location)
        await self._require_own_store(store, objects)
        self._folder.create()
        backup_id = None
        try:
            backup_id = await backups.begin(store, str(self._folder.path), self._with_layers)
            size_bytes, problems = await self._write(store, objects, backup_id)
            try:
                await backups.finish(store, backup_id)
                unreleased = len(await backups.list_backups(store))
            except OUTAGES:
                # The database may be gone for good, which is what the backup is for.
                warn("the database stopped answering, so it may list this backup as unfinished")
                unreleased = 1
        except BaseException:
            self._folder.discard()
            with suppress(*OUTAGES):
                await backups.release(store, [backup_id] if backup_id else [])
            raise
        for problem in problems.values():
            warn(f"a layer is damaged in the store, so the backup lacks it: {problem}")
        self._report(backup_id, size_bytes, unreleased)

    async def _require_own_store(self, store: Store, objects: ObjectStore) -> None:
        async with store.pool.acquire() as connection:
            has_layers = bool((await backups.layers_in_use(connection)).of_tenants)
        if has_layers and await recorded_database(objects) is None:
            raise CliError(f"{self._location} is not this stack's store; set SANDLOT_STORE_URL")
        # This also marks a store that is still empty, so that no drill can claim it.
        await check_database(objects, store.database_id)

    async def _write(
        self, store: Store, objects: ObjectStore, backup_id: str
    ) -> tuple[int, dict[str, str]]:
        self._progress.step("Dumping the database")
        taken_at, layers = await self._dump(store, backup_id)
        verb, target = "Checking", None
        if self._with_layers:
            verb, target = "Copying", open_object_store(str(self._folder.store), "")
        problems = await LayerCopier(objects, target).run(
            layers, lambda percent: self._progress.step(f"{verb} layers: {percent // 10 * 10}%")
        )
        if self._with_key:
            keys.write_key(self._folder.key, self._key)
        description = Description(
            FORMAT_VERSION,
            id=backup_id,
            region=store.region,
            database_id=store.database_id,
            taken_at=taken_at,
            key_check=rekeying.check_value(self._key),
            store=str(self._location),
            has_layers=self._with_layers,
            has_key=self._with_key,
            layers=Layers(
                [each for each in layers.of_tenants if each.id not in problems],
                [digest for digest in layers.public if digest not in problems],
            ),
            files=0,
        )
        return self._folder.seal(description), problems

    async def _dump(self, store: Store, backup_id: str) -> tuple[datetime, Layers]:
        # A layer that is still in clear may be encrypted after the dump, with a key that the dump
        # must therefore hold already.
        for tenant in await tenants.list_tenants(store):
            await data_keys.ensure(store, self._key, tenant.id)
        await history.number_committed(store)
        async with (
            store.pool.acquire() as connection,
            connection.transaction(isolation="repeatable_read", readonly=True),
        ):
            await connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            (row,) = await connection.fetch("SELECT pg_export_snapshot(), now()")
            layers = await backups.layers_in_use(connection)
            await backups.protect(store, backup_id, layers)
            await dump.dump(self._source.database_url, row[0], self._folder.dump)
        return row[1], layers

    def _report(self, backup_id: str, size_bytes: int, unreleased: int) -> None:
        print(f"Wrote the backup {backup_id} to {self._folder.path} ({size(size_bytes)}).")
        if self._with_layers:
            print("It holds the database, and a copy of the stored layers.")
        else:
            print(f"It holds the database, and needs the layers in {self._location}.")
        if self._with_key:
            print("It holds the encryption key too, so whoever can read it can read everything.")
        else:
            print("It does not hold the encryption key. Without that key it cannot be restored.")
        print(f"Its layers are not collected until `sandlot backup release {backup_id}`.")
        if unreleased > 1:
            print(f"{unreleased} backups are not yet released; see `sandlot backup ls`.")
