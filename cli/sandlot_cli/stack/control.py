"""How an administrator's command reaches the database and the bus."""

import os
from collections.abc import Mapping
from pathlib import Path

from sandlot_cli.errors import CliError
from sandlot_cli.stack.discovery import data_dir_in_use
from sandlot_cli.stack.privileges import become_root
from sandlot_cli.stack.runtime import Runtime
from sandlot_shared.settings import ControlSettings, SettingsError, load

_REQUIRED = ("SANDLOT_DATABASE_URL", "SANDLOT_NATS_URL", "SANDLOT_ENCRYPTION_KEY_FILE")


def control_settings(data_dir: Path | None) -> ControlSettings:
    """From the environment if that is complete, else the running stack's, which takes root."""
    environ: Mapping[str, str] = os.environ
    if not all(environ.get(name) for name in _REQUIRED):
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
