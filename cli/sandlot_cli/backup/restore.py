"""Restores a backup into an empty database, and a store that is then the restored stack's alone.

The database is marked as being restored from its first commit to the last step, and no service
starts on it meanwhile. Each step can be repeated, so an interrupted restore is simply run again.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import asyncpg
from msgspec import Struct

from sandlot_cli.backup import dump, streams
from sandlot_cli.backup.folder import BackupFolder, Description
from sandlot_cli.backup.layers import LayerCopier, inventory, open_source
from sandlot_cli.errors import CliError
from sandlot_cli.output import print_table, warn
from sandlot_cli.stack.configuration import Configuration
from sandlot_cli.stack.down import shutdown
from sandlot_cli.stack.host.files import write_file
from sandlot_cli.stack.host.processes import Process
from sandlot_cli.stack.progress import Progress
from sandlot_cli.stack.state import logs
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.runtime import Roster, Runtime
from sandlot_cli.stack.up import plan, postgres
from sandlot_cli.stack.up.readiness import check_external_nats
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import SCHEDULER
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.runtime.settings import ServiceSettings, load
from sandlot_shared.store import Store, open_store
from sandlot_shared.store.config import operator_keys, rekeying, tenants
from sandlot_shared.store.connect import create_pool
from sandlot_shared.store.log import epochs
from sandlot_shared.store.state import backups
from sandlot_snapshotter.location import store_location
from sandlot_snapshotter.object_store import DATABASE_KEY, ObjectStore, open_object_store
from sandlot_snapshotter.repository import check_database, recorded_database

# In place of a backup's id, for a database that was recovered by other means.
_RECOVERED = "recovered"
_MOST_PROBLEMS_SHOWN = 10


class Options(Struct, kw_only=True, frozen=True):
    take_over: bool
    from_store: str | None
    webhooks: bool
    revoke_keys: bool
    partial: bool
    uses_data_folder: bool


class Restore:
    def __init__(
        self,
        configuration: Configuration,
        backup: tuple[BackupFolder, Description] | None,
        options: Options,
    ) -> None:
        """Without a backup, the outside database has already been recovered by other means."""
        self._configuration = configuration
        self._folder = backup[0] if backup else None
        self._backup = backup[1] if backup else None
        self._options = options
        self._data = DataFolder(Path(configuration.host.data_dir))
        store_url = configuration.environ.get("SANDLOT_STORE_URL")
        self._location = store_location(store_url, configuration.host.data_dir)
        self._source = self._source_location()
        self._progress = Progress()

    def run(self) -> None:
        key = self._read_key()
        if self._folder:
            dump.program("pg_restore")
            location = self._location
            if isinstance(location, Path) and location.resolve().is_relative_to(self._folder.path):
                raise CliError(f"{location} lies inside the backup, which a stack must not change")
        if self._options.uses_data_folder:
            self._check_data_folder()
        with self._bus_settings() as bus_settings, self._database() as database_url:
            asyncio.run(self._restore(database_url, bus_settings, key))

    def _source_location(self) -> Path | str:
        if self._options.from_store:
            return store_location(self._options.from_store, "")
        if self._folder and self._backup and self._backup.has_layers:
            return self._folder.store
        return store_location(self._backup.store, "") if self._backup else self._location

    def _read_key(self) -> bytes:
        path = self._configuration.external.encryption_key_file
        if not path and self._folder and self._backup and self._backup.has_key:
            path = str(self._folder.key)
        if not path:
            raise CliError("this needs the region's key; name it in SANDLOT_ENCRYPTION_KEY_FILE")
        key = keys.read_key(path)
        if self._backup and rekeying.check_value(key) != self._backup.key_check:
            raise CliError(f"{path} is not the key that the region had at the time of this backup")
        return key

    def _check_data_folder(self) -> None:
        data = self._data
        data.check_usable()
        if (
            data.api_key.exists()
            or data.worker_identity.exists()
            or Runtime(data.path).is_running()
        ):
            raise CliError(
                f"{data.path} holds a stack. Choose another --data-dir, or delete that stack and "
                "all its data with `sandlot down --purge`"
            )
        if self._folder and self._folder.path.is_relative_to(data.path):
            raise CliError(f"{self._folder.path} lies inside {data.path}; move it out first")

    @contextmanager
    def _bus_settings(self) -> Iterator[ServiceSettings | None]:
        """None if the stack will have a NATS of its own, which starts empty."""
        configuration = self._configuration
        if not configuration.external.nats_url:
            yield None
            return
        environ = dict(configuration.environ)
        with tempfile.TemporaryDirectory() as private:
            if credentials := plan.scheduler_credentials(configuration):
                path = write_file(Path(private, "scheduler.creds"), credentials)
                environ["SANDLOT_NATS_CREDENTIALS_FILE"] = str(path)
            check_external_nats(environ, "the server of SANDLOT_NATS_URL")
            yield load(ServiceSettings, environ)

    @contextmanager
    def _database(self) -> Iterator[str]:
        """Gives its URL. A private PostgreSQL runs for the length of the block."""
        data, outside_url = self._data, self._configuration.external.database_url
        if self._options.uses_data_folder:
            data.path.mkdir(0o711, parents=True, exist_ok=True)
            data.claim(self._configuration.external.worker_id)
        if outside_url:
            yield outside_url
            return
        with data.locked():
            runtime = Runtime(data.path)
            shutdown.stop_processes(runtime)
            runtime.create()
            logs.write_to(data.log("supervisor").open("a"))
            program = postgres.prepare(data.postgres, runtime.socket_dir)
            with data.log("postgres").open("ab") as log:
                child = program.start(log)
            try:
                # If this process is killed, the next restore, `up` or `down` stops the server.
                server = Process.of(program.name, child.pid, program.stop_signal)
                runtime.write_roster(Roster(Process("restore", 0, None), [server], {}))
                yield postgres.database_url(runtime.socket_dir)
            finally:
                child.send_signal(program.stop_signal)
                child.wait()
                runtime.remove()

    async def _restore(
        self, database_url: str, bus_settings: ServiceSettings | None, key: bytes
    ) -> None:
        async with AsyncExitStack() as cleanup:
            bus = None
            if bus_settings:
                await (bus := Bus(bus_settings, SCHEDULER)).connect()
                cleanup.push_async_callback(bus.close)
                await streams.check_unused(bus, self._options.take_over)
            target = open_object_store(str(self._location), "")
            owner = await recorded_database(target)
            store = await cleanup.enter_async_context(self._opened(database_url, owner, key))
            takes_store = self._options.take_over and owner is not None
            if not takes_store:
                await check_database(target, store.database_id)
            await self._fill_store(store, target)
            if takes_store:
                # From here on the original can neither store nor collect, even if it starts again.
                await target.replace(DATABASE_KEY, f"{store.database_id}\n".encode())
                await target.make_durable(DATABASE_KEY)
            if bus and self._options.take_over:
                await streams.delete_streams(bus)
            if self._options.uses_data_folder:
                self._data.note_store(is_elsewhere=self._location != self._data.snapshots)
                if not self._configuration.external.encryption_key_file:
                    write_file(self._data.encryption_key, f"{key.hex()}\n")
            await self._begin_epoch(store, target if takes_store else None)

    @asynccontextmanager
    async def _opened(
        self, database_url: str, store_owner: str | None, key: bytes
    ) -> AsyncIterator[Store]:
        """Gives the restored database, which has its new id and is marked as being restored."""
        backup, region = self._backup, self._configuration.region
        is_new, cell = await _inspect(database_url)
        is_resumed = cell.get("restoring") == (backup.id if backup else _RECOVERED)
        if backup and not (is_new or is_resumed):
            raise CliError("the database is not empty, and a restore overwrites nothing")
        if not (backup or cell):
            raise CliError("the database holds no Sandlot; recover it first, or name a backup")
        old_id = backup.database_id if backup else str(cell["database_id"])
        if store_owner and not (is_resumed and store_owner == cell["database_id"]):
            self._check_take_over(store_owner, old_id)
        if self._folder and backup and not is_resumed:
            self._progress.step("Loading the database")
            dump.load(database_url, self._folder.dump, epochs.new_database_id(old_id), backup.id)
        store = await open_store(database_url, region, for_restore=True)
        try:
            await rekeying.require_key(store, key, "the given key")
            if not (backup or is_resumed):
                await epochs.mark_recovered(store, _RECOVERED)
            yield store
        finally:
            await store.close()

    def _check_take_over(self, store_owner: str, old_id: str) -> None:
        if not self._options.take_over:
            raise CliError(
                f"{self._location} is another stack's store. For a drill, name an empty one in "
                "SANDLOT_STORE_URL, or leave that unset. If that stack is gone for good, give "
                "--take-over"
            )
        if epochs.lineage(store_owner) != epochs.lineage(old_id):
            raise CliError(f"{self._location} is the store of an unrelated stack")

    async def _fill_store(self, store: Store, target: ObjectStore) -> None:
        if self._backup:
            layers = self._backup.layers
        else:
            async with store.pool.acquire() as connection:
                layers = await backups.layers_in_use(connection)
        if not (layers.of_tenants or layers.public):
            return
        is_in_place = self._source == self._location
        copier = LayerCopier(open_source(self._source), None if is_in_place else target)
        verb = "Checking" if is_in_place else "Copying"
        problems = await copier.run(
            layers, lambda percent: self._progress.step(f"{verb} layers: {percent // 10 * 10}%")
        )
        for problem in list(problems.values())[:_MOST_PROBLEMS_SHOWN]:
            warn(problem)
        if problems and not self._options.partial:
            raise CliError(
                f"{self._source} lacks {len(problems)} of the backup's layers, as it does once "
                "the backup has been released. Run this again with --from-store and a store that "
                "has them, or with --partial to do without them"
            )

    async def _begin_epoch(self, store: Store, taken_over: ObjectStore | None) -> None:
        backup, options = self._backup, self._options
        await epochs.begin(store, backup.taken_at if backup else None)
        await epochs.forget_protection(store, backup.id if backup else None)
        adopted_id = None
        if taken_over:
            adopted_id = await epochs.adopt_layers(store, *await inventory(taken_over))
        await epochs.give_up_workers(store)
        disabled = 0 if options.webhooks else await epochs.disable_webhooks(store)
        await _review_keys(store, options.revoke_keys)
        await epochs.finish(store)
        when = f" as it was at {backup.taken_at:%Y-%m-%d %H:%M:%S} UTC" if backup else ""
        print(f"Restored the region {store.region}{when}, with the store {self._location}.")
        await _warn_of_undone_changes(store)
        if disabled:
            print(f"Webhooks that are now disabled: {disabled}. Each resumes when it is set again.")
        if adopted_id:
            print(
                "What the store held is kept, for later backups, until "
                f"`sandlot backup release {adopted_id}`."
            )


async def _review_keys(store: Store, revoke: bool) -> None:
    """Another region's keys are left out, since that region sends their revocations again."""
    of_tenants = [
        each
        for each in await tenants.list_keys(store)
        if each.state == "active" and region_of(each.id, Kind.KEY) == store.region
    ]
    rows = [(each.id, each.tenant, each.label) for each in of_tenants]
    if revoke:
        for each in of_tenants:
            await tenants.revoke_key(store, each.id)
        print(f"Keys that are now revoked: {len(rows) + await operator_keys.revoke_issued(store)}.")
        rows = []
    of_operators = await operator_keys.list_keys(store)
    rows += [(each.id, "(operator)", each.label) for each in of_operators if not each.revoked_at]
    if rows:
        print("These keys work, even if they were revoked after the backup. Review them:")
        print_table([("ID", "TENANT", "LABEL"), *rows])
    if count := await store.pool.fetchval("SELECT count(*) FROM active_links"):
        print(f"Port links that work, even if they were revoked after the backup: {count}.")


async def _warn_of_undone_changes(store: Store) -> None:
    names = ", ".join(each.name for each in await tenants.list_tenants(store)) or "none"
    print(
        "Whatever else was taken away after the backup is back. Take it away again:\n"
        f"  Tenants that exist, even if they were erased since: {names}\n"
        "  Workers that were revoked or forgotten since: `sandlot admin revoke WORKER`\n"
        "  JetStream credentials that were revoked since: `sandlot admin tenant revoke-stream`\n"
        "  Secrets, webhooks, quotas, ceilings and host lists are as they were then, "
        "but for what other regions send again."
    )


async def _inspect(database_url: str) -> tuple[bool, dict[str, object]]:
    """Whether the database is empty, and its row of `cell` if it is Sandlot's. Migrates nothing."""
    pool = await create_pool(database_url, patience_s=30)
    try:
        tables = "SELECT count(*) FROM pg_tables WHERE schemaname = ANY(current_schemas(false))"
        try:
            cell = dict(await pool.fetchrow("SELECT * FROM cell") or {})
        except asyncpg.UndefinedTableError:
            cell = {}
        return not await pool.fetchval(tables), cell
    finally:
        await pool.close()
