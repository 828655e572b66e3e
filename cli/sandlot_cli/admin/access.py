"""How the administrator's commands reach the database, and the options that they share."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Annotated, TypeVar

from cyclopts import Parameter

from sandlot_cli.errors import CliError
from sandlot_cli.stack.host.privileges import become_root, require_linux
from sandlot_cli.stack.state.discovery import data_dir_in_use
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.runtime.settings import ControlSettings, SettingsError, load
from sandlot_shared.store import OUTAGES, Store, open_store

T = TypeVar("T")

DataDir = Annotated[Path | None, Parameter(help="The local stack's data folder.")]
Json = Annotated[bool, Parameter(negative="", help="Print JSON.")]
_REQUIRED = ("SANDLOT_DATABASE_URL", "SANDLOT_NATS_URL", "SANDLOT_ENCRYPTION_KEY_FILE")


def with_store(
    data_dir: Path | None, work: Callable[[Store], Awaitable[T]], patience_s: float = 0
) -> T:
    async def run() -> T:
        store = await open_store(settings.database_url, settings.region, patience_s)
        try:
            return await work(store)
        finally:
            await store.close()

    try:
        settings = control_settings(data_dir)
        return asyncio.run(run())
    except (RequestError, SettingsError) as error:
        raise CliError(str(error)) from None
    except OUTAGES as error:
        raise CliError(f"the database is not answering: {error}") from None


def has_database_settings() -> bool:
    return all(os.environ.get(name) for name in _REQUIRED)


def control_settings(data_dir: Path | None) -> ControlSettings:
    """Reads the settings from the environment, or else from the running stack, which needs root."""
    environ: Mapping[str, str] = os.environ
    if not has_database_settings():
        require_linux()
        data_dir = data_dir_in_use(data_dir)
        runtime = Runtime(data_dir)
        if not runtime.is_running():
            raise CliError(
                f"no stack is running in {data_dir}; run `sandlot up --detach`, "
                f"or set {', '.join(_REQUIRED)}"
            )
        become_root()
        environ = next(each.environ for each in runtime.plan() if each.name == "scheduler")
    try:
        return load(ControlSettings, environ)
    except SettingsError as error:
        raise CliError(str(error)) from None
