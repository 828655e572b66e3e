"""Saves a VM's memory, device state and disk, or its disk alone, as a layer in the layer cache."""

import asyncio
import errno
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog
from msgspec.structs import replace

from sandlot_shared.domain.errors import Cause, Failed, RequestError
from sandlot_shared.protocol import layers
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_shared.runtime.files import publish_folder, reflink, sync_path
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.microvm.host.blocking import in_thread, uninterrupted
from sandlot_worker.microvm.host.extents import changed_ranges
from sandlot_worker.microvm.layers.cache import LayerCacheManager
from sandlot_worker.microvm.layers.lineage import link_layer
from sandlot_worker.microvm.layers.trimming import find_unused, trim
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.space import DiskSpace
from sandlot_worker.microvm.vmm.interface import VmmError
from sandlot_worker.microvm.volumes.capture import VolumeCapture

_SAVE_TIMEOUT_S = 600
_CLOCK_TIMEOUT_S = 5

log = structlog.get_logger()


class CaptureJob:
    """One attempt at a capture. The layer is built in a draft folder and renamed into place."""

    def __init__(
        self,
        machine: Machine,
        layer_id: str,
        memory: bool,
        cache_manager: LayerCacheManager,
        space: DiskSpace,
        on_resumed: Callable[[], None] | None,
        volumes: VolumeCapture,
    ) -> None:
        self._machine = machine
        self._lineage = machine.resources.lineage
        self._layer_id = layer_id
        self._memory = memory
        self._cache_manager = cache_manager
        self._space = space
        self._on_resumed = on_resumed
        self._volumes = volumes
        self._folder = cache_manager.layer_cache.folder(layer_id)
        self._frozen_s = 0.0
        self._clock_setting: asyncio.Task[None] | None = None

    async def run(self, then_resume: bool) -> float:
        """Returns the milliseconds for which the VM was paused."""
        try:
            async with self._machine.lineage_lock:
                with self._cache_manager.pinned(self._layer_id, *self._lineage.public_parents):
                    if self._folder.exists():
                        await self._set_final_state(then_resume)
                        # An earlier worker may have died between the rename and its sync.
                        await in_thread(sync_path, self._folder.parent)
                    else:
                        await self._make_layer(then_resume)
        except (OSError, VmmError) as error:
            raise self._failure(error) from error
        finally:
            if self._clock_setting is not None:
                await self._clock_setting
        return self._frozen_s * 1000

    async def _set_final_state(self, then_resume: bool) -> None:
        async with self._machine.control:
            await (self._resume() if then_resume else self._machine.set_paused(True))

    async def _make_layer(self, then_resume: bool) -> None:
        machine, draft = self._machine, self._cache_manager.new_draft()
        owes_resume = then_resume
        try:
            if machine.ended.done():
                raise VmmError("the VM has ended")
            max_bytes = machine.max_capture_bytes() if self._memory else 0
            with self._space.promised(max_bytes, is_last_resort=not then_resume):
                await self._volumes.discard()
                await in_thread(self._begin, draft)
                await self._volumes.begin()
                unused = await find_unused(machine, draft)
                async with machine.control:
                    frozen_at = time.monotonic()
                    await machine.set_paused(True)
                    changed_memory = await self._save(draft)
                    if then_resume:
                        await self._resume()
                        owes_resume = False
                    self._frozen_s = time.monotonic() - frozen_at
                changed_memory = await in_thread(trim, draft, unused, changed_memory)
                await in_thread(self._describe, draft, changed_memory)
                for layer_id in reversed(self._lineage.public_parents):
                    await self._cache_public_layer(layer_id)
                # These come first, so that a layer with memory never lacks its volumes.
                await self._volumes.publish()
                crash_point("worker.capture.written")
                await self._publish(draft)
        except BaseException:
            await uninterrupted(self._undo(draft, owes_resume))
            raise
        await self._volumes.clear()
        await self._cache_manager.remove_draft(draft)
        self._cache_manager.end_grace([self._layer_id])

    def _begin(self, draft: Path) -> None:
        """Does what can be done before the guest is paused."""
        self._lineage.record_capture(self._layer_id)
        draft.mkdir()
        if self._memory and (basis := self._lineage.basis_memory):
            reflink(basis, draft / layers.MEMORY_FILE)

    async def _save(self, draft: Path) -> list[layers.Range]:
        crash_point("worker.capture.frozen")
        changed: list[layers.Range] = []
        if self._memory:
            async with asyncio.timeout(_SAVE_TIMEOUT_S):
                changed = await self._machine.save(draft, self._lineage.basis_memory)
            await self._volumes.save_the_rest(draft)
        await self._volumes.save()
        await in_thread(reflink, self._machine.resources.files.disk, draft / layers.DISK_FILE)
        # The reflink has flushed the disk's pages. If the host dropped any, the layer would lack
        # them.
        self._machine.check_writes()
        if not self._machine.has_vm:
            raise VmmError("the VM has ended")
        return changed

    def _describe(self, draft: Path, changed_memory: list[layers.Range]) -> None:
        ancestry, changed = self._lineage.ancestry, {}
        if parent_disk := self._lineage.parent_disk:
            changed[layers.DISK_FILE] = changed_ranges(draft / layers.DISK_FILE, parent_disk)
            if self._memory and ancestry.memory_basis == ancestry.parent:
                changed[layers.MEMORY_FILE] = changed_memory
        description = layers.Description(
            id=self._layer_id,
            parent=ancestry.parent,
            parent_is_public=ancestry.parent in ancestry.public,
            changed=changed,
            size=self._machine.size,
            platform=replace(self._machine.platform, kernel=ancestry.kernel),
        )
        (draft / layers.DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))

    async def _cache_public_layer(self, layer_id: str) -> None:
        """Puts a public ancestor in the layer cache, where the snapshotter can read it."""
        layer_cache, held = self._cache_manager.layer_cache, self._lineage.folder / layer_id
        folder, is_base = layer_cache.folder(layer_id), (held / layers.MEMORY_FILE).exists()
        if layer_cache.has(layer_id, memory=is_base):
            return
        draft, replaced = self._cache_manager.new_draft(), self._cache_manager.new_draft()
        try:
            await in_thread(link_layer, held, draft)
            # Replace a base snapshot that was fetched without its memory.
            if folder.exists() and not layer_cache.has(layer_id, memory=is_base):
                folder.rename(replaced)
            try:
                await in_thread(publish_folder, draft, folder)
            except OSError as error:
                # Another capture or a fetch may have added it first.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            self._cache_manager.end_grace([layer_id])
        finally:
            await self._cache_manager.remove_draft(draft)
            await self._cache_manager.remove_draft(replaced)

    async def _publish(self, draft: Path) -> None:
        try:
            await in_thread(publish_folder, draft, self._folder)
        except BaseException:
            # Undo the rename if it happened, since a failed capture must leave no layer.
            if not draft.exists():
                self._folder.rename(draft)
            raise

    async def _undo(self, draft: Path, resume: bool) -> None:
        if resume:
            with suppress(Failed):
                await self._set_final_state(then_resume=True)
        await self._volumes.clear()
        await self._volumes.discard()
        await self._cache_manager.remove_draft(draft)

    async def _resume(self) -> None:
        if self._machine.paused and not self._machine.held:
            await self._machine.set_paused(False)
            self._clock_setting = asyncio.create_task(self._set_clock())

    async def _set_clock(self) -> None:
        try:
            async with asyncio.timeout(_CLOCK_TIMEOUT_S):
                await self._machine.agent.prepare(None)
        except (AgentDisconnected, RequestError, TimeoutError) as error:
            sandbox_id = self._machine.sandbox_id
            log.warning(
                "the clock was not set after a capture", sandbox=sandbox_id, why=repr(error)
            )
        if self._on_resumed:
            self._on_resumed()

    def _failure(self, error: OSError | VmmError) -> Failed:
        ended = self._machine.ended
        if why := ended.result() if ended.done() else self._machine.killed_for:
            return Failed(why.cause, why.message)
        if isinstance(error, TimeoutError):
            return Failed(Cause.TIMED_OUT, f"the VM was not saved within {_SAVE_TIMEOUT_S} s")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return Failed(Cause.HOST_DISK_FULL, "the worker's disk is full")
        return Failed(Cause.WORKER_ERROR, f"the VM could not be saved: {error}")
