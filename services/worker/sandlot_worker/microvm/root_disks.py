"""The root disks of the built-in templates on this worker's datastore. Each is a public layer."""

import asyncio
import os
import shutil
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import structlog

from sandlot_shared.domain.built_ins import BUILT_INS, PREPARE_TIMEOUT_S
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol.layers import DISK_FILE
from sandlot_shared.protocol.wire import DEFAULT_TEMPLATE
from sandlot_shared.runtime.settings import HostSettings, variable_name
from sandlot_worker.microvm import guest_image
from sandlot_worker.microvm.guest_image.cache import digest_of
from sandlot_worker.microvm.guest_image.image import find_root_disk
from sandlot_worker.microvm.guest_image.rootfs import ROOTFS
from sandlot_worker.microvm.guest_image.tools import Progress
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.layers.lineage import Inheritance
from sandlot_worker.microvm.setup import import_layer
from sandlot_worker.microvm.space import DiskSpace
from sandlot_worker.microvm.starter import Starter

_BUILD_SETTINGS = ("cache_dir", "debian_mirror", "guest_architecture")
_ERROR_CHARACTERS = 2000

log = structlog.get_logger()


class RootDisk(NamedTuple):
    template: str
    layer_id: str
    path: Path
    inheritance: Inheritance
    """For a machine that boots this disk, or one that derives from it."""


class RootDisks:
    """`base`'s disk comes with the guest image. The others are built at their first use."""

    def __init__(self, starter: Starter, settings: HostSettings, space: DiskSpace) -> None:
        self._starter, self._settings, self._space = starter, settings, space
        self._images = starter.layout.images
        self._layer_ids = {DEFAULT_TEMPLATE: starter.image.digest}
        self._preparing: dict[str, asyncio.Task[None]] = {}
        self._listeners = defaultdict[str, list[Progress]](list)
        for name in BUILT_INS.keys() - self._layer_ids.keys():
            entry = find_root_disk(settings, name)
            if entry and (self._images / digest_of(entry)).exists():
                self._layer_ids[name] = digest_of(entry)

    def find(self, name: str) -> RootDisk | None:
        if (layer_id := self._layer_ids.get(name)) is None:
            return None
        path = self._images / layer_id / DISK_FILE
        return RootDisk(name, layer_id, path, self._starter.inheritance_from(layer_id))

    def layer_ids(self) -> list[str]:
        return list(self._layer_ids.values())

    def prepared(self) -> tuple[str, ...]:
        """The templates whose use needs no build. `sandlot template prepare` may add one."""
        return tuple(name for name in BUILT_INS if name in self._layer_ids or self._is_cached(name))

    async def ensure(self, name: str, progress: Progress) -> RootDisk:
        """Raises `Failed`. A build that has begun goes on if its caller gives up."""
        if found := self.find(name):
            return found
        if not self._is_cached(name):
            progress(
                f"Building the template {name} on this worker, which takes minutes. "
                f"`sandlot template prepare {name}` does that ahead of time."
            )
        if name not in self._preparing:
            self._preparing[name] = asyncio.create_task(self._prepare(name))
            self._preparing[name].add_done_callback(lambda _: self._forget(name))
        self._listeners[name].append(progress)
        try:
            await asyncio.shield(self._preparing[name])
        finally:
            self._listeners[name].remove(progress)
        found = self.find(name)
        assert found is not None
        return found

    def remove_outdated(self) -> None:
        """Disks that were reflinked from those are not affected. Blocking."""
        for folder in self._images.iterdir():
            if folder.name not in self._layer_ids.values():
                shutil.rmtree(folder)

    async def close(self) -> None:
        tasks = list(self._preparing.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _is_cached(self, name: str) -> bool:
        # Each heartbeat asks, and must be sent also while the cache's disk is failing.
        with suppress(OSError):
            return find_root_disk(self._settings, name) is not None
        return False

    def _forget(self, name: str) -> None:
        task = self._preparing.pop(name)
        if not task.cancelled() and (error := task.exception()):
            log.warning("a built-in template was not prepared", template=name, why=str(error))

    async def _prepare(self, name: str) -> None:
        try:
            if not self._is_cached(name):
                async with asyncio.timeout(PREPARE_TIMEOUT_S):
                    await self._build(name)
            if (entry := find_root_disk(self._settings, name)) is None:
                raise HostError("Sandlot was upgraded under this worker, which must be restarted")
            self._space.require_space((entry / ROOTFS).stat().st_blocks * 512)
            layer_id = digest_of(entry)
            await in_thread(import_layer, self._images / layer_id, {DISK_FILE: entry / ROOTFS})
        except (HostError, OSError) as error:
            why = str(error) or f"it took more than {PREPARE_TIMEOUT_S} s"
            raise Failed(
                Cause.WORKER_ERROR,
                f"the worker could not build the template {name}; "
                f"run `sandlot template prepare {name}` on its host: {why}",
            ) from error
        self._layer_ids[name] = layer_id

    async def _build(self, name: str) -> None:
        """Runs in a process group of its own, so that a cancellation can kill all of it."""
        given = {variable_name(key): getattr(self._settings, key) or "" for key in _BUILD_SETTINGS}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", guest_image.__name__, name),
            env=os.environ | given,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        assert process.stdout is not None
        try:
            async for line in process.stdout:
                for progress in self._listeners[name]:
                    progress(f"{name}: {line.decode(errors='replace').strip()}")
            _, stderr = await process.communicate()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
        if process.returncode:
            raise HostError(stderr.decode(errors="replace")[-_ERROR_CHARACTERS:])
