"""What `sandlot doctor` finds of the data folder, its disks and the object store."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from sandlot_cli.errors import CliError
from sandlot_cli.stack.configuration import Configuration
from sandlot_cli.stack.doctor import Finding
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.integrity import require_intact
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_shared.domain.errors import Failed
from sandlot_shared.protocol.store_health import StoreHealthFile
from sandlot_shared.runtime.settings import SettingsError
from sandlot_snapshotter.location import store_location
from sandlot_worker.control.status_files import StatusFiles

_GIB = 2**30
_WANTED_GIB = 5
# With less, not even one sandbox of the default size can be suspended.
_FULL_BELOW_GIB = 0.5
_STORE_TIMEOUT_S = 15
_STORE_REMEDY = "Check SANDLOT_STORE_URL, the AWS_* variables and the server."


def check_storage(configuration: Configuration) -> Iterator[Finding]:
    folder = DataFolder(Path(configuration.host.data_dir))
    yield _free_space(folder.path)
    try:
        yield from _contents(folder, configuration)
    except PermissionError:
        yield Finding("note", f"cannot look into {folder.path}", "Run `sudo sandlot doctor`.")


def _contents(folder: DataFolder, configuration: Configuration) -> Iterator[Finding]:
    try:
        folder.check_usable()
        marker = folder.marker()
        if marker and not (marker.joined or Runtime(folder.path).is_running()):
            require_intact(folder, configuration)
    except CliError as error:
        yield Finding("problem", error.message)
    if (datastore := folder.path / "worker/volume").is_mount():
        yield _free_space(datastore)
    if not StatusFiles(str(folder.path)).working.exists():
        yield from _store_of_settings(configuration)
    # A running stack may have other settings than this shell, so ask its snapshotter instead.
    elif error_text := StoreHealthFile(str(folder.path)).read_error():
        yield Finding(
            "problem", f"the snapshotter cannot use the store: {error_text}", _STORE_REMEDY
        )
    else:
        yield Finding("ok", "the snapshotter reports no trouble with the store")


def _free_space(path: Path) -> Finding:
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    free_gib = shutil.disk_usage(nearest).free / _GIB
    text = f"{free_gib:.1f} GiB free for {path}"
    if free_gib < _FULL_BELOW_GIB:
        remedy = (
            "Delete sandboxes, snapshots or other files there, or grow the disk. "
            "A worker's datastore grows to SANDLOT_VOLUME_GIB when the worker starts."
        )
        return Finding("problem", f"the disk is full: {text}", remedy)
    if free_gib < _WANTED_GIB:
        return Finding("note", text, f"Sandlot works best with {_WANTED_GIB} GiB or more.")
    return Finding("ok", text)


def _store_of_settings(configuration: Configuration) -> Iterator[Finding]:
    if not (url := configuration.environ.get("SANDLOT_STORE_URL")):
        return
    location = store_location(url, configuration.host.data_dir)
    if isinstance(location, Path):
        if location.exists() and not location.is_dir():
            yield Finding("problem", f"the store {location} is not a folder", _STORE_REMEDY)
        else:
            yield _free_space(location)
        return
    try:
        asyncio.run(_try_bucket(location, configuration.host.data_dir))
    except (Failed, SettingsError, TimeoutError) as error:
        reason = str(error) or "no answer"
        yield Finding("problem", f"cannot use the store {location}: {reason}", _STORE_REMEDY)
    else:
        yield Finding("ok", f"the store {location} answers")


async def _try_bucket(url: str, data_dir: str) -> None:
    # Imported here, since few hosts have a bucket and its client is slow to load.
    from sandlot_shared.runtime.telemetry import configure_logs
    from sandlot_snapshotter.object_store import open_object_store

    configure_logs("error")
    async with asyncio.timeout(_STORE_TIMEOUT_S):
        await open_object_store(url, data_dir).check("doctor")
