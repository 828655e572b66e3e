"""backup, with its ls, verify and release; restore."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import asyncpg
import nats.errors
from cyclopts import App, Parameter

from sandlot_cli.backup.create import Backup, Source, find_source
from sandlot_cli.backup.folder import BackupFolder
from sandlot_cli.backup.restore import Options, Restore
from sandlot_cli.commands.timers import parse_time
from sandlot_cli.errors import CliError
from sandlot_cli.output import age, show
from sandlot_cli.stack.configuration import configure
from sandlot_cli.stack.host import prepare
from sandlot_cli.stack.host.packages import missing_packages
from sandlot_cli.stack.host.privileges import become_root
from sandlot_cli.stack.progress import Progress
from sandlot_cli.stack.state import discovery
from sandlot_cli.stack.up.launch import Launch, listen_address, refuse_joined_folder
from sandlot_shared.domain.errors import Failed, RequestError
from sandlot_shared.runtime.settings import SettingsError
from sandlot_shared.store import Store, open_store
from sandlot_shared.store.state import backups

T = TypeVar("T")

Flag = Annotated[bool, Parameter(negative=())]
DataDir = Annotated[Path | None, Parameter(help="The local stack's data folder.")]

app = App(name="backup", help="Back up a running stack into a new folder.")


@app.default
def take(
    folder: Path,
    /,
    *,
    layers: bool | None = None,
    key: bool | None = None,
    data_dir: DataDir = None,
) -> None:
    """Back up a running stack, and keep its layers from collection until it is released.

    Parameters
    ----------
    folder
        A new or empty folder, outside the data folder.
    layers
        Copy the stored layers too. By default, if the store is a folder and not a bucket.
    key
        Include the region's encryption key. By default, if it lies in the data folder.
    """
    with _explained():
        source = find_source(data_dir)
        os.umask(0o077)
        # As an interrupt, these remove the unfinished backup and release its layers.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
        _with_store(source, Backup(source, folder.resolve(), layers, key).run)


@app.command
def ls(*, json: Flag = False, data_dir: DataDir = None) -> None:
    """List the backups that have not been released, oldest first.

    Parameters
    ----------
    json
        Print JSON.
    """
    with _explained():
        found = _with_store(find_source(data_dir), backups.list_backups)
    rows = [
        (
            each.id,
            age(each.started_at),
            "whole" if each.finished_at else "unfinished",
            str(each.protected_layers),
            each.location,
        )
        for each in found
    ]
    show(found, json, ("ID", "TAKEN", "STATE", "PROTECTS", "LOCATION"), rows)


@app.command
def release(*ids: str, older_than: str | None = None, data_dir: DataDir = None) -> None:
    """Let the layers of backups be collected. Their folders are left alone.

    Parameters
    ----------
    ids
        The backups to release.
    older_than
        Instead, all that are older than 6h, 30d or the like, but for the newest whole one.
    """
    if bool(ids) == (older_than is not None):
        raise CliError("give the ids of backups, or --older-than")
    kept_s = None if older_than is None else parse_time("--older-than", older_than)

    async def work(store: Store) -> list[str]:
        found, chosen = await backups.list_backups(store), list(dict.fromkeys(ids))
        if unknown := set(ids) - {each.id for each in found}:
            raise CliError(f"there is no backup {min(unknown)}; see `sandlot backup ls`")
        if kept_s is not None:
            now, newest = datetime.now(UTC), [each for each in found if each.finished_at][-1:]
            old = [each for each in found if (now - each.started_at).total_seconds() > kept_s]
            chosen = [each.id for each in old if each not in newest]
        await backups.release(store, chosen)
        return chosen

    with _explained():
        for backup_id in _with_store(find_source(data_dir), work):
            print(backup_id)


@app.command
def verify(folder: Path, /) -> None:
    """Check that a backup's folder is whole and undamaged. It needs no stack.

    Parameters
    ----------
    folder
        The backup.
    """
    _become_root_to_read(folder)
    found = BackupFolder(folder).verify()
    print(f"The backup {found.id} of {found.taken_at:%Y-%m-%d %H:%M:%S} UTC is whole.")
    if not found.has_layers:
        print(f"Its layers are in {found.store}, and were not checked.")


def restore(
    folder: Path | None = None,
    /,
    *,
    take_over: Flag = False,
    webhooks: bool | None = None,
    revoke_keys: Flag = False,
    from_store: str | None = None,
    partial: Flag = False,
    recovered_database: Flag = False,
    start: bool = True,
    data_dir: Path | None = None,
    listen: str | None = None,
    pool: int | None = None,
    vmm: Literal["auto", "firecracker", "qemu"] | None = None,
    install_deps: Flag = False,
) -> None:
    """Make a new stack from a backup, and start it. By default this is safe beside the original.

    Parameters
    ----------
    folder
        The backup.
    take_over
        The original is gone for good. Use its store and its NATS, if the settings name them.
    webhooks
        Go on calling tenants' webhooks. By default only with --take-over.
    revoke_keys
        Revoke every API key, so that none works that was revoked after the backup.
    from_store
        Read the layers from this folder or bucket, such as a replica of the original's.
    partial
        Go on although some layers are missing.
    recovered_database
        In place of a folder: SANDLOT_DATABASE_URL has just been recovered by other means.
    start
        Start the stack. Give --no-start if systemd, Compose or Helm runs the services.
    data_dir
        A new data folder; /var/lib/sandlot by default.
    listen
        As for `sandlot up`.
    pool
        As for `sandlot up`.
    vmm
        As for `sandlot up`.
    install_deps
        As for `sandlot up`.
    """
    if (folder is None) != recovered_database:
        raise CliError("give a backup's folder, or --recovered-database")
    environ = {name: value for name, value in os.environ.items() if value}
    if recovered_database and "SANDLOT_DATABASE_URL" not in environ:
        raise CliError("--recovered-database needs SANDLOT_DATABASE_URL")
    if recovered_database and not (take_over or from_store):
        raise CliError("--recovered-database needs --take-over, or for a drill --from-store")
    if "SANDLOT_REGIONS" in environ and not take_over:
        raise CliError(
            "the other regions would take a drill for the original, and follow its revocations and "
            "erasures; unset SANDLOT_REGIONS, or if the original is gone for good give --take-over"
        )
    outside = {"SANDLOT_DATABASE_URL", "SANDLOT_STORE_URL"}
    uses_data_folder = start or not outside <= environ.keys()
    if uses_data_folder:
        become_root()
    os.umask(0o077)
    backup = None
    if folder:
        _become_root_to_read(folder)
        found = BackupFolder(folder.resolve())
        backup = found, (description := found.verify())
        if environ.setdefault("SANDLOT_REGION", description.region) != description.region:
            raise CliError(f"this backup is of the region {description.region}; set SANDLOT_REGION")
    configuration = configure(discovery.data_dir_to_start(data_dir), listen, pool, vmm, environ)
    if start:
        refuse_joined_folder(configuration)
        listen_address(configuration)
        prepare.ensure_packages(missing_packages(configuration.external), install_deps, Progress())
    options = Options(
        take_over=take_over,
        from_store=from_store,
        webhooks=take_over if webhooks is None else webhooks,
        revoke_keys=revoke_keys,
        partial=partial,
        uses_data_folder=uses_data_folder,
    )
    with _explained():
        Restore(configuration, backup, options).run()
    if start:
        os.umask(0o022)
        try:
            Launch(configuration).up(detach=True, install_deps=install_deps)
        except CliError as error:
            error.add_note("the restore is done; once that is mended, run `sandlot up`")
            raise


def _become_root_to_read(folder: Path) -> None:
    if os.path.exists(folder) and not os.access(folder, os.R_OK):
        become_root()


def _with_store(source: Source, work: Callable[[Store], Awaitable[T]]) -> T:
    async def run() -> T:
        store = await open_store(source.database_url, source.region, patience_s=0)
        try:
            return await work(store)
        finally:
            await store.close()

    return asyncio.run(run())


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (RequestError, SettingsError, Failed) as error:
        raise CliError(str(error)) from None
    except (asyncpg.PostgresError, asyncpg.InterfaceError, ConnectionError) as error:
        raise CliError(f"cannot use the database: {error}") from None
    except nats.errors.Error as error:
        raise CliError(f"cannot use NATS: {error}") from None
