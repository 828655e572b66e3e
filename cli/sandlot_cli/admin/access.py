"""What the administrator's commands share."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

from cyclopts import Parameter

from sandlot_cli.errors import CliError
from sandlot_cli.stack.control import control_settings
from sandlot_shared.errors import Refusal
from sandlot_shared.settings import SettingsError
from sandlot_shared.store import OUTAGES, Store, open_store

T = TypeVar("T")

DataDir = Annotated[Path | None, Parameter(help="The local stack's data folder.")]
Json = Annotated[bool, Parameter(negative="", help="Print JSON.")]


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
    except (Refusal, SettingsError) as error:
        raise CliError(str(error)) from None
    except OUTAGES as error:
        raise CliError(f"the database is not answering: {error}") from None
